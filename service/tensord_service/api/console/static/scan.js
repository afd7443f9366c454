// The scan view. The page only uploads the file, and the service parses the table.

import { SAFETENSORS, computeMilliseconds, request } from "./api.js";
import { byId, element, fill, latest, message, table } from "./dom.js";
import { bytes, count, counted, duration, shortened } from "./format.js";
import { hasKey } from "./key.js";
import { loadPlotly, showPlot } from "./plot.js";
import { readReply } from "./safetensors.js";
import { Series } from "./series.js";
import { curlSnippet, pythonSnippet } from "./snippets.js";

const SAMPLE = { name: "seattle-weather.csv", path: "console/seattle-weather.csv", column: "temp_min" };
const LAYOUT = ["delimiter", "decimal", "header", "skip"];
const NUMERIC = "not asked for"; // the reason for leaving out a column that could be scanned
const MAX_ROWS = 100;
const run = latest("scan-output");

let source = null; // its `name`, a promise of its `content`, the `column` last chosen, and for the sample a `path`
let columns = null; // the columns that can be scanned, once the service has reported them

export function offerDevices(names) {
  const selected = byId("device").value;
  fill("device", names.map((name) => new Option(name, name, false, name === selected)));
}

export function retryScan() {
  if (source && byId("scan-result").hidden) run(scan, showError);
}

function open(description, read) {
  for (const id of [...LAYOUT, "dtype", "typed-column"]) byId(id).value = "";
  offerColumns(null);
  fill("file-name", element("strong", {}, description.name));
  // A copy, since a browser refuses to send a file that has been saved again since it was chosen.
  const content = read().then((buffer) => new Blob([buffer]));
  source = { ...description, content };
  run(scan, showError);
}

function openFile(file) {
  const unreadable = () => Promise.reject(new Error("the browser cannot read it; is it a folder, or very large?"));
  open({ name: file.name }, () => file.arrayBuffer().catch(unreadable));
}

async function scan(signal) {
  const [op, reverse] = [byId("op").value, byId("reverse").checked];
  const [content] = await Promise.all([source.content, loadPlotly()]);
  signal.throwIfAborted();
  fill("file-name", element("strong", {}, source.name), element("span", { class: "quiet" }, bytes(content.size)));
  const post = (name, query) =>
    request(`v1/ops/${name}?${new URLSearchParams(query)}`, {
      method: "POST",
      headers: { "content-type": "text/csv", accept: SAFETENSORS },
      body: content,
      signal,
    }).catch((error) => {
      throw new Error(error.message.replace(`${name}: `, "")); // it may name an op that the user did not choose
    });

  if (!columns) {
    // Any op reports the columns. This one's result is a single number, and with its dtype no integer is too large.
    const typed = byId("typed-column").value.trim();
    const selection = typed && { columns: quotedName(typed) };
    const reply = await post("sum", { dtype: "float64", ...selection, ...controlValues(LAYOUT) });
    const { columns: read, left_out } = (await readReply(reply)).table;
    signal.throwIfAborted();
    offerColumns([...read, ...Object.keys(left_out).filter((name) => left_out[name] === NUMERIC)]);
  }
  source.column = byId("column").value;
  const query = { columns: quotedName(source.column), ...(reverse && { reverse: "true" }) };
  Object.assign(query, controlValues(["device", "dtype", ...LAYOUT]));
  const reply = await post(op, { ...query, echo: "true" });
  const result = await readReply(reply);
  signal.throwIfAborted();

  const series = new Series(result, op, reverse);
  [byId("scan-empty").hidden, byId("scan-result").hidden] = [true, false];
  showSummary(series, `${duration(computeMilliseconds(reply))} on ${query.device}`);
  showReport(series, result.table);
  showRows(series);
  showSnippets({ op, query, source, needsKey: hasKey() });
  await showPlot(series);
}

/** Return the values of the controls that are set. A control's id is the name of its query parameter. */
function controlValues(ids) {
  return Object.fromEntries(ids.map((id) => [id, byId(id).value]).filter(([, value]) => value));
}

/** Quote a column's name for the `columns` parameter, which is a row of CSV. */
function quotedName(name) {
  return /[",]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name;
}

function offerColumns(names) {
  columns = names;
  fill("column", (names ?? []).map((name) => new Option(shortened(name, 80), name, false, name === source.column)));
  byId("column").disabled = !names;
  askForColumn(false);
}

function askForColumn(isTyped) {
  const hadFocus = document.activeElement === byId("typed-column");
  [byId("column-field").hidden, byId("typed-column-field").hidden] = [isTyped, !isTyped];
  if (hadFocus && !isTyped) byId("column").focus();
}

function showSummary(series, timing) {
  const row = series.records ? series.records.at(-1) : series.last;
  const word = { cummin: "Lowest", cummax: "Highest" }[series.op] ?? `${series.name} ends at`;
  if (series.last === null) {
    fill("headline", "The column has no values");
  } else {
    const date = series.date(row) && ` on ${shortened(series.date(row), 64)}`;
    fill("headline", `${word} `, element("strong", {}, series.running.text(row)), `${date}, at row ${row}`);
  }
  const records = series.records && counted(series.records.length, "record");
  const details = [counted(series.length, "row"), series.running.dtype, records, timing];
  fill("scan-facts", details.filter(Boolean).join(" · "));
}

function showReport(series, { notes, warnings, left_out }) {
  fill("scan-messages", warnings.map((text) => messageWithFix("warning", text)));
  const others = Object.entries(left_out).filter(([name, why]) => why !== NUMERIC && name !== series.dates?.column);
  const named = others.slice(0, 20).map(([name, reason]) => `${shortened(name, 60)} (${reason})`);
  if (others.length > named.length) named.push(`and ${count(others.length - named.length)} more`);
  const lines = [
    ...notes,
    series.undrawn && `NaN, infinity and numbers beyond 1e304 are not drawn: ${counted(series.undrawn, "row")}`,
    others.length && `left out ${named.join(", ")}`,
  ];
  fill("scan-notes", lines.filter(Boolean).map((line) => element("li", {}, line[0].toUpperCase() + line.slice(1))));
  byId("credit").hidden = !source.path;
}

function showRows(series) {
  const total = series.records?.length ?? series.length;
  const rows = Array.from({ length: Math.min(total, MAX_ROWS) }, (_, back) =>
    series.records ? series.records[total - 1 - back] : series.rowAt(total - 1 - back),
  );
  const parts = [
    ["Row", "number", String],
    series.dates && [shortened(series.dates.column, 40), "", (row) => shortened(series.date(row), 64)],
    [shortened(series.column, 40), "number", (row) => series.input.text(row)],
    !series.records && [series.op, "number", (row) => series.running.text(row)],
  ].filter(Boolean);
  const title = series.records ? "Records" : "Last rows";
  const what = series.records ? "The rows that set or equal the record, from the end of the scan back." : "";
  const part = total > rows.length ? ` The last ${rows.length} of ${count(total)}.` : "";
  fill("rows-heading", title);
  fill(
    "rows",
    table(title, parts, rows.map((row) => parts.map(([, , cell]) => cell(row)))),
    element("p", { class: "notes" }, what + part),
  );
}

function showSnippets(call) {
  fill("curl", curlSnippet(call));
  fill("python", pythonSnippet(call));
  fill(
    "snippet-note",
    !source.path && "Run them in the file's folder. ",
    call.needsKey && "They read your key from TENSORD_API_KEY.",
  );
}

/** Build a message. If it suggests a command-line flag, add a button that leads to the matching control. */
function messageWithFix(kind, text) {
  const [, flag] = /--(?:no-)?(reverse|dtype|delimiter|decimal|header|skip)\b/.exec(text) ?? [];
  const box = message(kind, text);
  if (!flag) return box;
  const label = { reverse: "Reverse the scan", dtype: "Use float64" }[flag] ?? "Show that option";
  const button = element("button", { type: "button", class: "small" }, label);
  button.addEventListener("click", () => {
    byId("options").open ||= flag !== "reverse";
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
  // One column's bad cell fails the whole table, and then no list of columns comes back.
  if (!columns && /\bcolumn/.test(error.message)) askForColumn(true);
}

async function copy(button) {
  const snippet = byId(button.dataset.copies);
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    button.textContent = "Copied";
  } catch {
    // Over plain HTTP, only a page on loopback has the clipboard.
    getSelection().selectAllChildren(snippet);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

byId("scan-form").addEventListener("submit", (event) => event.preventDefault());
byId("scan-form").addEventListener("change", ({ target }) => {
  if (target.id === "file") {
    if (target.files.length) openFile(target.files[0]);
    target.value = ""; // or choosing the same file again, once it is fixed, would do nothing
  } else if (source) {
    if ([...LAYOUT, "typed-column"].includes(target.id)) columns = null;
    run(scan, showError);
  }
});
byId("choose").addEventListener("click", () => byId("file").click());
byId("sample").addEventListener("click", () => open(SAMPLE, async () => (await request(SAMPLE.path)).arrayBuffer()));
for (const button of document.querySelectorAll("[data-copies]")) button.addEventListener("click", () => copy(button));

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
