// Posts the input to the server, and renders the response with view.js. User text is inserted only through textContent.
"use strict";

const TURN_FILE_PATTERN = /\.(rttm|srt|vtt)$/i;
const CLOUD_NAMES = { google: "Google", wit: "Wit.ai" };
const UNREACHABLE_MESSAGE = "The server does not respond. Check that it is still running.";

const getElement = (id) => document.getElementById(id);
let model = null;
let recording = null;
let request = null;
let audioUrl = null;

// `progress` is a fraction, true for an indeterminate bar, or false for none.
function showStatus(status, progress = false) {
  getElement("status").textContent = status;
  getElement("progress").hidden = progress === false;
  if (typeof progress === "number") getElement("progress").value = progress;
  else getElement("progress").removeAttribute("value");
  getElement("cancel").hidden = !request;
}

// Aborts the pending request and clears the result, so that a stale result is never shown with new input.
function resetPage(errorMessage = "") {
  request?.abort();
  request = null;
  getElement("result").querySelector("audio")?.pause();
  getElement("result").replaceChildren();
  if (audioUrl) URL.revokeObjectURL(audioUrl);
  audioUrl = null;
  getElement("error").textContent = errorMessage;
  getElement("error").hidden = !errorMessage;
  showStatus("");
}

// Uses XMLHttpRequest, because fetch does not report upload progress.
function postRequest(path, body, maxMegabytes, byteCount, waitingStatus, onResponse) {
  if (byteCount > maxMegabytes * 1e6) return resetPage(`That is larger than this server's limit of ${maxMegabytes} MB.`);
  resetPage();
  const xhr = (request = new XMLHttpRequest());
  xhr.open("POST", path);
  xhr.responseType = "json";
  xhr.upload.onprogress = (event) => showStatus("Sending…", event.loaded / event.total);
  xhr.upload.onload = () => showStatus(waitingStatus, true);
  xhr.onerror = () => resetPage(UNREACHABLE_MESSAGE);
  xhr.onload = () => {
    if (xhr.status !== 200) return resetPage(xhr.response?.error || `The server returned status ${xhr.status}.`);
    request = null;
    showStatus(xhr.response.warnings?.join(" ") || "Done.");
    onResponse(xhr.response);
    getElement("result").scrollIntoView({ block: "nearest" });
  };
  showStatus("Sending…", true);
  xhr.send(body);
}

function submitDialogue() {
  const text = getElement("dialogue").value;
  if (!text.trim()) return resetPage("Type at least one turn.");
  const body = new Blob([JSON.stringify({ text })], { type: "application/json" });
  postRequest("chat", body, model.limits.text_mb, body.size, "Reading…", ({ turns }) => {
    showTimeline(getElement("result"), { recording: "", seconds: null, classes: model.classes, turns }, null);
  });
}

function submitRecording() {
  const [file, [turns]] = [recording, getElement("turns").files];
  getElement("clear-turns").hidden = !turns;
  const speakers = getElement("speakers");
  speakers.disabled = getElement("channels").checked || Boolean(turns);
  if (!file) return;
  if (!speakers.checkValidity()) return resetPage(`Speakers must be a whole number from ${speakers.min} to ${speakers.max}, or empty.`);
  getElement("file-name").textContent = file.name;
  const form = new FormData();
  form.append("audio", file);
  form.append("channels", getElement("channels").checked);
  if (turns) form.append("turns", turns);
  if (speakers.value && !speakers.disabled) form.append("speakers", speakers.valueAsNumber);
  postRequest("timeline", form, model.limits.recording_mb, file.size, "Listening. A long recording takes minutes.", (timeline) => {
    audioUrl = URL.createObjectURL(file);
    showTimeline(getElement("result"), timeline, audioUrl);
  });
}

// `files` holds a recording, a file of turn times, or both.
function selectFiles(files) {
  if (!model.accepts.includes("recordings")) return resetPage("This server reads only typed text.");
  const turnFiles = files.filter((file) => TURN_FILE_PATTERN.test(file.name));
  const audioFiles = files.filter((file) => !turnFiles.includes(file));
  if (audioFiles.length > 1 || turnFiles.length > 1) return resetPage("Give one recording at a time, with or without its turn times.");
  if (turnFiles.length) {
    const transfer = new DataTransfer();
    transfer.items.add(turnFiles[0]);
    getElement("turns").files = transfer.files;
  } else if (recording && recording.name !== audioFiles[0].name) {
    getElement("turns").value = ""; // The turn times belong to the previous recording.
  }
  recording = audioFiles[0] || recording;
  submitRecording();
}

function addEventHandlers() {
  getElement("text-form").onsubmit = (event) => {
    event.preventDefault();
    submitDialogue();
  };
  getElement("dialogue").onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submitDialogue();
  };
  getElement("recording").onchange = ({ target }) => {
    if (target.files.length) selectFiles([...target.files]);
    target.value = ""; // So that the same file can be chosen again.
  };
  getElement("channels").onchange = getElement("turns").onchange = getElement("speakers").onchange = submitRecording;
  getElement("audio-form").onsubmit = (event) => event.preventDefault(); // Enter in the number field.
  getElement("clear-turns").onclick = () => {
    getElement("turns").value = "";
    getElement("turns").focus();
    submitRecording();
  };
  getElement("cancel").onclick = () => {
    resetPage();
    showStatus("Cancelled.");
  };
  // On the whole document, because the browser navigates to a file that is dropped outside a drop target.
  document.ondragover = document.ondragleave = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    getElement("drop").classList.toggle("drag-over", event.type === "dragover");
    if (event.type === "drop" && event.dataTransfer.files.length) selectFiles([...event.dataTransfer.files]);
  };
}

function showModelInfo() {
  const modalities = [model.reads.includes("audio") && "voice", model.reads.includes("text") && "words"].filter(Boolean);
  const context = model.reads.includes("context") ? ", in the dialogue's context" : "";
  getElement("about").textContent = `Tells ${model.classes.join(", ")} from each turn's ${modalities.join(" and ")}${context}.`;
  getElement("file-name").textContent = `Up to ${model.limits.recording_minutes} minutes and ${model.limits.recording_mb} MB`;
  const cloud = CLOUD_NAMES[model.transcripts];
  getElement("privacy").textContent = cloud ? `The server sends audio to ${cloud} to be transcribed.` : "The server keeps nothing.";
  getElement("text-form").hidden = !model.accepts.includes("text");
  getElement("audio-form").hidden = !model.accepts.includes("recordings");
}

async function initPage() {
  try {
    while ((await fetch("health")).status === 503) {
      showStatus("The server is compiling the model…", true);
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
    model = await (await fetch("model")).json();
  } catch {
    return resetPage(UNREACHABLE_MESSAGE);
  }
  resetPage();
  showModelInfo();
  addEventHandlers();
}

initPage();
