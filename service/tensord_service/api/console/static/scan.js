// The scan view. The page only uploads the file, and the service parses the table.

import { SAFETENSORS, computeMilliseconds, request } from "./api.js";
import { byId, element, fill, latest, message } from "./dom.js";
import { FORMATS, formatOf, save, withoutExtension } from "./files.js";
import { bytes, duration } from "./format.js";
import { hasKey } from "./key.js";
import { loadPlotly } from "./plot.js";
import { readReply } from "./safetensors.js";
import * as form from "./scan-form.js";
import { NUMERIC, showResult, shownCall } from "./scan-result.js";

const SAMPLE = { name: "seattle-weather.csv", path: "console/seattle-weather.csv", column: "temp_min" };
const FLAG = /--(?:no-)?(reverse|dtype|delimiter|decimal|header|skip|encoding|sheet)\b/;
const run = latest("scan-output");
const runDownload = latest("downloads");

let source = null; // its `name`, `format` and a promise of its `content`; for the sample also a `path` and a `column`
let hasColumns = false; // whether the service has reported the columns, with the file read as the controls now say

export function retryScan() {
  if (source && byId("scan-result").hidden) run(scan, showError);
}

function open(description, read) {
  // A copy, since a browser refuses to send a file that has been saved again since it was chosen.
  const content = read().then((buffer) => new Blob([buffer]));
  source = { ...description, format: formatOf(description.name), content };
  hasColumns = false;
  form.resetForFile(source.format);
  fill("file-name", element("strong", {}, source.name));
  run(scan, showError);
}

function openFile(file) {
  const unreadable = () => Promise.reject(new Error("the browser cannot read it; is it a folder, or very large?"));
  open({ name: file.name }, () => file.arrayBuffer().catch(unreadable));
}

async function post({ op, query, source, contentType }, accept, signal) {
  const headers = { "content-type": contentType, accept };
  if (source.format.isGzipped) headers["content-encoding"] = "gzip";
  const options = { method: "POST", headers, body: await source.content, signal };
  return request(`v1/ops/${op}?${new URLSearchParams(query)}`, options).catch((error) => {
    error.message = error.message.replace(`${op}: `, ""); // it may name an op that the user did not choose
    throw error;
  });
}

async function scan(signal) {
  const [content] = await Promise.all([source.content, loadPlotly()]);
  signal.throwIfAborted();
  fill("file-name", element("strong", {}, source.name), element("span", { class: "quiet" }, bytes(content.size)));
  const file = { source, contentType: form.contentType(source.format) };
  if (!hasColumns) await findColumns(file, signal);

  const call = { ...file, op: byId("op").value, query: form.opQuery() };
  const reply = await post({ ...call, query: { ...call.query, echo: "true" } }, SAFETENSORS, signal);
  const result = await readReply(reply);
  signal.throwIfAborted();

  fill("scan-messages", result.table.warnings.map((text) => messageWithFix("warning", text)));
  fill("download-messages");
  const timing = `${duration(computeMilliseconds(reply))} on ${call.query.device}`;
  await showResult({ ...call, needsKey: hasKey() }, result, timing);
}

async function findColumns(file, signal) {
  // Any op reports the columns. This one's result is a single number, and with its dtype no integer is too large.
  const call = { ...file, op: "sum", query: { dtype: "float64", ...form.readingQuery() } };
  const { columns, left_out, sheets = [], sheet } = (await readReply(await post(call, SAFETENSORS, signal))).table;
  signal.throwIfAborted();

  const [others, isNumeric] = [Object.keys(left_out), (name) => left_out[name] === NUMERIC];
  const isFirst = !byId("column").value;
  form.offerSheets(sheets, sheet);
  form.offerColumns([...columns, ...others.filter(isNumeric)], others.filter((name) => !isNumeric(name)));
  if (isFirst && source.column) byId("column").value = source.column;
  hasColumns = true;
}

async function download(extension, signal) {
  const call = shownCall();
  fill("download-messages");
  const reply = await post(call, FORMATS.get(extension).media, signal);
  save(await reply.blob(), `${withoutExtension(call.source.name)}-${call.op}.${extension}`);
}

/** Build a message. If it suggests a command-line flag, add a button that leads to the matching control. */
function messageWithFix(kind, text) {
  const [, flag] = FLAG.exec(text) ?? [];
  const box = message(kind, text);
  if (!flag || byId(flag).closest("[data-reading][hidden], [data-setting][hidden]")) return box;
  const labels = { reverse: "Reverse the scan", dtype: "Use float64", encoding: "Choose the encoding" };
  const button = element("button", { type: "button", class: "small" }, labels[flag] ?? "Show that option");
  button.addEventListener("click", () => {
    byId("options").open ||= byId("options").contains(byId(flag));
    byId(flag).focus();
    if (flag === "reverse") byId(flag).checked = true;
    else if (flag === "dtype") byId(flag).value = "float64";
    else return;
    run(scan, showError);
  });
  box.append(button);
  return box;
}

function showError(error) {
  byId("scan-empty").hidden = byId("scan-result").hidden = true;
  fill("scan-messages", messageWithFix("error", error.message));
  if (error.sheets) form.offerSheets(error.sheets, error.sheet);
  // One column's bad cell fails the whole table, and then no list of columns comes back.
  if (!hasColumns && /\bcolumn/.test(error.message)) form.askForColumn(true);
}

byId("scan-form").addEventListener("submit", (event) => event.preventDefault());
byId("scan-form").addEventListener("change", ({ target }) => {
  if (target.id === "file") {
    if (target.files.length) openFile(target.files[0]);
    target.value = ""; // or choosing the same file again, once it is fixed, would do nothing
  } else if (source) {
    if (form.READING.includes(target.id)) hasColumns = false;
    run(scan, showError);
  }
});
byId("choose").addEventListener("click", () => byId("file").click());
byId("sample").addEventListener("click", () => open(SAMPLE, async () => (await request(SAMPLE.path)).arrayBuffer()));
for (const button of document.querySelectorAll("[data-downloads]")) {
  const task = (signal) => download(button.dataset.downloads, signal);
  const showFailure = (error) => fill("download-messages", message("error", error.message));
  button.addEventListener("click", () => runDownload(task, showFailure));
}

// The whole page accepts a drop, since after a near miss the browser would navigate to the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type !== "drop" || !event.dataTransfer.files.length) return;
    location.hash = "scan";
    openFile(event.dataTransfer.files[0]);
  });
}
