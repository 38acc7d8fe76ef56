"""Scoring a saved model: through a class map, by column, and under simulated recording conditions."""
