// Start the page, and show the view that the URL's fragment names.

import { getJson } from "./api.js";
import { byId, fill, message } from "./dom.js";
import { keyEvents } from "./key.js";
import "./program.js";
import { offerDevices } from "./scan-form.js";
import { retryScan } from "./scan.js";
import { refreshStatus } from "./status.js";

const VIEWS = ["scan", "program", "status"];

function showView() {
  const current = VIEWS.find((view) => location.hash === `#${view}`) ?? VIEWS[0];
  for (const view of VIEWS) {
    const link = document.querySelector(`nav a[href="#${view}"]`);
    byId(`${view}-view`).hidden = view !== current;
    link.setAttribute("aria-current", view === current ? "page" : "false");
    if (view === current) document.title = `${link.textContent} · tensord`;
  }
  refreshStatus();
}

/** Load the list of devices. This also finds out whether the service needs a key, before anything is uploaded. */
async function connect() {
  try {
    offerDevices((await getJson("v1/devices")).devices.map((device) => device.name));
    fill("service-messages");
    retryScan();
  } catch (error) {
    const needsKey = error.code === "unauthorized";
    fill("service-messages", message("error", needsKey ? "this service needs a key; choose Enter key" : error.message));
  }
}

addEventListener("hashchange", showView);
keyEvents.addEventListener("change", connect);
showView();
connect();
