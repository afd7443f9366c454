// The status view: devices, memory, the queue, workers and stored tensors. It polls only while it is visible.

import { getJson } from "./api.js";
import { byId, element, fill, latest, message, table, update } from "./dom.js";
import { bytes, count, counted, tensorType } from "./format.js";
import { keyEvents } from "./key.js";

const REFRESH_MILLISECONDS = 2000;
const PAGE = 50;
const MEMORY = { live: "Live tensors", peak: "Peak", yours: "Yours", quota: "Your quota", total: "On the device" };
const run = latest();

let timer = null;
let pages = [""]; // the `after` parameter of each page up to the present one
let next = null;

export function refreshStatus() {
  clearTimeout(timer);
  if (byId("status-view").hidden || document.hidden) return run.stop();
  const schedule = () => (timer = setTimeout(refreshStatus, REFRESH_MILLISECONDS));
  run(
    (signal) => load(signal).then(schedule),
    (error) => {
      clear();
      // The page says once, at its top, that it lacks a key.
      if (error.code === "unauthorized") return;
      update("status-messages", message("error", error.message));
      schedule();
    },
  );
}

async function load(signal) {
  const query = new URLSearchParams({ prefix: byId("prefix").value, after: pages.at(-1), limit: PAGE });
  // One after the other, or the queue would count the page's own listing.
  const { devices, workers, queue } = await getJson("v1/devices", signal);
  const stored = await getJson(`v1/tensors?${query}`, signal);
  fill("status-messages");
  update("devices", devices.map(deviceTile), queueTile(queue));
  showWorkers(workers);
  showTensors(stored);
}

function clear() {
  for (const id of ["devices", "tensors", "stored-bytes"]) fill(id);
  byId("workers-panel").hidden = byId("pages").hidden = true;
}

function tile(title, subtitle, gauge, figures) {
  return element(
    "section",
    { class: "panel", "aria-label": title },
    element("div", { class: "title" }, element("h2", {}, title), element("span", { class: "quiet" }, subtitle)),
    gauge,
    element("dl", {}, figures.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)])),
  );
}

function gauge(label, value, max, text) {
  const figure = element("p", { class: "figure" }, element("strong", {}, text(value)), ` of ${text(max)} ${label}`);
  return element("div", {}, figure, element("meter", { value, max, "aria-label": label }));
}

/** Build a device's tile. Which figures it has depends on the kind of device. */
function deviceTile({ name, model, platform, threads, package: plugIn, workers, executables, memory = {} }) {
  const kind = model ?? plugIn ?? (platform && `on ${platform}`) ?? (threads && counted(threads, "thread"));
  const figures = Object.entries(MEMORY)
    .filter(([key]) => Number.isFinite(memory[key]))
    .map(([key, title]) => [title, bytes(memory[key])]);
  if (executables) figures.push(["Executables", `${count(executables.count)} of ${count(executables.capacity)}`]);
  if (workers) figures.push(["Workers", workers.join(", ") || "none"]);
  return tile(name, kind, memory.limit > 0 && gauge("used", memory.used, memory.limit, bytes), figures);
}

function queueTile({ running, waiting, limit }) {
  const figures = [["Running", count(running)], ["Waiting", count(waiting)]];
  return tile("Queue", "all tenants", gauge("waiting", waiting, limit, count), figures);
}

function showWorkers(workers) {
  const figures = ["Threads", "Memory", "Disk", "Running"].map((title) => [title, "number"]);
  const columns = [["Name", "code"], ["Devices"], ...figures];
  const rows = workers.map((worker) => [
    worker.name + (worker.leaving ? " (leaving)" : ""),
    worker.devices.map((device) => device.name).join(", "),
    count(worker.threads),
    bytes(worker.memory),
    bytes(worker.disk),
    count(worker.running),
  ]);
  byId("workers-panel").hidden = !workers.length;
  update("workers", table("Workers", columns, rows, { stacks: true }));
}

function showTensors(page) {
  const columns = [["Name", "code wide"], ["Type", "code"], ["Size", "number"], ["Modified", "number"]];
  const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
  const rows = page.tensors.map((entry) => [entry.name, tensorType(entry), bytes(entry.bytes), when(entry.modified)]);
  const none = byId("prefix").value ? "No name starts with that." : "None here. PUT /v1/tensors/{name} stores one.";
  update(
    "tensors",
    rows.length ? table("Stored tensors", columns, rows, { stacks: true }) : element("p", { class: "quiet" }, none),
  );
  fill("stored-bytes", `${bytes(page.bytes)} of ${bytes(page.quota)} on disk`);
  next = page.next;
  byId("pages").hidden = next === null && pages.length === 1;
  // Not `disabled`, which would take the keyboard's focus away on the last page.
  byId("previous-page").setAttribute("aria-disabled", pages.length === 1);
  byId("next-page").setAttribute("aria-disabled", next === null);
}

function goToPage(newPages) {
  [pages, next] = [newPages, null];
  refreshStatus();
}

byId("prefix").addEventListener("input", () => goToPage([""]));
byId("previous-page").addEventListener("click", () => pages.length > 1 && goToPage(pages.slice(0, -1)));
byId("next-page").addEventListener("click", () => next !== null && goToPage([...pages, next]));
document.addEventListener("visibilitychange", refreshStatus);
keyEvents.addEventListener("change", () => {
  clear();
  goToPage([""]);
});
