// Requests to the service. Every URL is relative, so that a proxy may put the service under a path.

import { askForKey, authorization } from "./key.js";

export const SAFETENSORS = "application/x-safetensors";

/** An error that has the fields of the service's problem document. */
export class Problem extends Error {
  constructor({ detail, code, step, sheet, sheets }) {
    super(detail);
    Object.assign(this, { code, step, sheet, sheets });
  }
}

export const absolute = (path) => new URL(path, location.origin + location.pathname).href;

/** Send a request. If the service needs a key, ask the user for one and try again. */
export async function request(path, options = {}) {
  for (;;) {
    const credentials = authorization();
    const reply = await send(path, { ...options, headers: { ...options.headers, ...credentials } });
    if (reply.ok) return reply;
    const problem = await problemOf(reply);
    if (problem.code !== "unauthorized" || !(await askForKey(credentials, problem.message))) throw problem;
  }
}

export async function getJson(path, signal) {
  return (await request(path, { signal })).json();
}

/** Read the compute time from a reply's Server-Timing header. */
export function computeMilliseconds(reply) {
  return Number(/compute;dur=([\d.]+)/.exec(reply.headers.get("server-timing"))?.[1] ?? NaN);
}

async function send(path, options) {
  try {
    return await fetch(path, { cache: "no-store", ...options });
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new Problem({ detail: "the service did not answer; it may have stopped, or the network may be down" });
  }
}

async function problemOf(reply) {
  if (reply.headers.get("content-type") === "application/problem+json") return new Problem(await reply.json());
  return new Problem({ detail: `something other than tensord answered, with the status ${reply.status}` });
}
