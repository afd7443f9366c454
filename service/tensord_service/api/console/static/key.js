// Ask the user for an API key, and keep it for as long as the tab is open.

import { byId, fill, message } from "./dom.js";

// Several services may share one origin, under a proxy's paths.
const STORAGE_KEY = `tensord key for ${location.pathname}`;
const dialog = byId("key-dialog");

let key = withStorage((storage) => storage.getItem(STORAGE_KEY));
let pendingDialog = null;
let isDeclined = false;

/** Fires "change" when a key is accepted or refused. */
export const keyEvents = new EventTarget();

export const hasKey = () => Boolean(key);

export const authorization = () => (key ? { authorization: `Bearer ${key}` } : {});

/** Handle a request that was refused with the headers `sent`. Return whether there is now another key to try. */
export async function askForKey(sent, reason) {
  if (key && sent.authorization !== authorization().authorization) return true;
  if (key) {
    setKey(null);
    fill("key-messages", message("error", reason));
  }
  return isDeclined ? false : ask();
}

function ask() {
  pendingDialog ??= new Promise((resolve) => {
    const closed = () => {
      [pendingDialog, isDeclined, byId("key").value] = [null, !key, ""];
      fill("key-messages");
      showButton();
      resolve(hasKey());
    };
    dialog.addEventListener("close", closed, { once: true });
    dialog.showModal();
  });
  return pendingDialog;
}

async function submit(event) {
  event.preventDefault();
  const candidate = byId("key").value.trim();
  const refusal = await refusalOf(candidate);
  if (refusal) {
    fill("key-messages", message("error", refusal));
    byId("key").select();
  } else if (dialog.open) {
    setKey(candidate);
    dialog.close();
  }
}

/** Try a key on the service. Return why it was refused, or null if it was accepted. */
async function refusalOf(candidate) {
  if (!/^[!-~]+$/.test(candidate)) return "that is not a key: a key is one word of ASCII";
  try {
    const reply = await fetch("v1/modes", { headers: { authorization: `Bearer ${candidate}` }, cache: "no-store" });
    return reply.ok ? null : (await reply.json()).detail;
  } catch {
    return "the service did not answer";
  }
}

function setKey(candidate) {
  key = candidate;
  withStorage((storage) => (candidate ? storage.setItem(STORAGE_KEY, candidate) : storage.removeItem(STORAGE_KEY)));
  keyEvents.dispatchEvent(new Event("change"));
}

/** Call `use` with the session storage. If the browser blocks that, the key lasts only until the page reloads. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function showButton() {
  byId("key-button").hidden = !key && !isDeclined;
  fill("key-button", key ? "Forget key" : "Enter key");
}

byId("key-form").addEventListener("submit", submit);
byId("key-cancel").addEventListener("click", () => dialog.close());
byId("key-button").addEventListener("click", () => {
  if (!key) return ask();
  withStorage((storage) => storage.removeItem(STORAGE_KEY));
  location.reload(); // so that nothing of the tenant's stays on the page
});
showButton();
