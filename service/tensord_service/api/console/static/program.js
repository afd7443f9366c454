// The program view, which runs or explains a program and shows its steps.

import { SAFETENSORS, computeMilliseconds, request } from "./api.js";
import { byId, element, fill, latest, message, table } from "./dom.js";
import { bytes, counted, duration, shortened, tensorType } from "./format.js";
import { lacksData, outline, withModes } from "./program-text.js";
import { keepLargeIntegers, readReply } from "./safetensors.js";
import { stepsOfExplanation, stepsOfFailure, stepsOfRun } from "./steps.js";

const STEPS = `  "steps": [
    {"op": "cummax", "args": {"x": "price", "dim": -1}, "out": ["peak", "peak_at"]},
    {"op": "divide", "args": {"x1": "price", "x2": "peak"}, "out": ["ratio"]},
    {"op": "min", "args": {"x": "ratio"}, "out": ["worst"]},
    {"op": "grad", "args": {"y": "worst", "wrt": ["price"]}, "out": ["slope"]}
  ],
  "fetch": ["peak", "worst", "slope"]`;
const EXAMPLES = {
  "example-data": '{"data": [10.0, 12.0, 9.0, 11.0], "requires_grad": true}',
  "example-symbols": '{"dtype": "float32", "shape": ["B", "T"], "requires_grad": true}',
};
// Ids keep these apart from the program's own modes. profile is below trace, so that it does not time the tracing.
const [PROFILE, TRACE] = ["console.profile", "console.trace"];
const MODES = [{ name: "profile", id: PROFILE }, { name: "trace", id: TRACE }];
const MAX_ELEMENTS = 24;
const MAX_OUTPUTS = 100;

const editor = byId("program-text");
const run = latest("program-output");

function submit({ explains }) {
  const [text, program] = [editor.value, outline(editor.value)];
  const task = program && (explains || lacksData(program)) ? explain : execute;
  fill("program-messages");
  byId("stop").hidden = false;
  run(
    (signal) => task(text, program, signal),
    (error) => showFailure(program, error),
  );
}

function post(path, body, accept, signal) {
  return request(path, { method: "POST", headers: { "content-type": "application/json", accept }, body, signal });
}

async function execute(text, program, signal) {
  const reply = await post("v1/run", program ? withModes(text, program, MODES) : text, SAFETENSORS, signal);
  const { outputs, kept = {}, stored = {}, reports = {} } = await readReply(reply);
  const { [TRACE]: trace = [], [PROFILE]: profile, ...programReports } = reports;
  const results = [
    ...[...outputs].map(([name, tensor]) => [name, tensor, () => elementsText(tensor)]),
    ...Object.entries(kept).map(([name, entry]) => [name, entry, () => `kept as ${entry.ref}`]),
    ...Object.entries(stored).map(([name, entry]) => [name, entry, () => `stored as ${entry.name}`]),
  ];
  const caption = `Ran ${counted(program?.steps?.length ?? 0, "step")} in ${duration(computeMilliseconds(reply))}`;
  const caveat = "A time includes compiling a kernel at its first use. Timing each step keeps xla from fusing them.";
  show(
    caption,
    panel("Steps", caption, stepsOfRun(program ?? {}, trace, profile?.traceEvents ?? []), note(caveat)),
    results.length > 0 && panel("Outputs", "", resultsTable(results)),
    Object.keys(programReports).length > 0 && panel("Reports", "", Object.entries(programReports).map(report)),
  );
}

async function explain(text, program, signal) {
  const reply = await post("v1/explain", text, "application/json", signal);
  const plan = JSON.parse(await reply.text(), keepLargeIntegers);
  const caption = `Explained ${counted(plan.steps.length, "step")}; nothing ran`;
  const bounds = Object.entries(plan.symbols).map(([name, { step, max }]) => `${name} <= ${max}, from step ${step}`);
  const rows = [
    ["Peak memory", bytes(plan.peak_bytes)],
    plan.resident_bytes !== 0 && ["Resident already", bytes(plan.resident_bytes)],
    plan.guards.length > 0 && ["Guards", plan.guards.join("\n")],
    bounds.length > 0 && ["Sizes that depend on data", bounds.join("\n")],
  ].filter(Boolean);
  const terms = rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", { class: "code" }, value)]);
  show(
    caption,
    panel("Steps", caption, stepsOfExplanation(program, plan)),
    panel("What it needs", "", element("dl", { class: "terms" }, terms), plan.ir && report(["XLA graph", plan.ir])),
  );
}

function showFailure(program, error) {
  if (!Array.isArray(program?.steps) || !(error.step < program.steps.length)) {
    show("");
    return fill("program-messages", message("error", error.message));
  }
  const caption = `Step ${error.step} failed, so nothing was kept or stored`;
  show(`${caption}: ${error.message}`, panel("Steps", caption, stepsOfFailure(program, error)));
  document.querySelector(".failed.reason").scrollIntoView({ block: "nearest" });
}

function show(summary, ...panels) {
  byId("stop").hidden = true;
  fill("program-summary", summary);
  fill("program-output", panels);
}

function panel(title, caption, ...children) {
  const head = element("div", {}, element("h2", {}, title), caption && element("p", { class: "quiet" }, caption));
  return element("div", { class: "panel" }, head, ...children);
}

const note = (text) => element("p", { class: "notes" }, text);

function report([name, content]) {
  const text = typeof content === "string" ? content : JSON.stringify(content, null, 2);
  return element("details", {}, element("summary", {}, name), element("pre", {}, shortened(text, 50_000)));
}

function resultsTable(results) {
  const rows = results.slice(0, MAX_OUTPUTS).map(([name, type, text]) => [name, tensorType(type), text()]);
  return [
    table("Outputs", [["Name", "code"], ["Type", "code"], ["Value", "code wide"]], rows, { stacks: true }),
    results.length > rows.length && note(`And ${counted(results.length - rows.length, "other")}.`),
  ];
}

/** Format a tensor's first elements as nested lists. */
function elementsText(tensor) {
  let at = 0;
  function nested([size, ...inner]) {
    if (size === undefined) return tensor.text(at++);
    const items = [];
    while (items.length < size && at < MAX_ELEMENTS) items.push(nested(inner));
    return `[${items.join(", ")}${items.length < size ? ", …" : ""}]`;
  }
  return tensor.size ? nested(tensor.shape) : "[]";
}

function showExample(id) {
  editor.value = `{\n  "inputs": {"price": ${EXAMPLES[id]}},\n${STEPS}\n}`;
}

byId("program-form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit({ explains: false });
});
byId("explain").addEventListener("click", () => submit({ explains: true }));
byId("stop").addEventListener("click", () => {
  run.stop();
  editor.focus();
  show("");
  fill("program-messages", message("warning", "stopped; the service ends the program at its next step"));
});
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit({ explains: false });
});
for (const id of Object.keys(EXAMPLES)) byId(id).addEventListener("click", () => showExample(id));
if (!editor.value) showExample("example-data");
