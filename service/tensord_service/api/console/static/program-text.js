// Work on a program as the text that the user typed, since JSON.parse would round an int64 and drop a ".0".

const STRING = String.raw`"[^"\\]*(?:\\.[^"\\]*)*"`;

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** Parse a program for display, never for sending. Return null if it is not a JSON object; the service says why. */
export function outline(text) {
  const quoted = (token) => (token.startsWith('"') ? token : `"${token}"`);
  try {
    const program = JSON.parse(text.replace(new RegExp(`${STRING}|NaN|-?Infinity`, "g"), quoted));
    return isObject(program) ? program : null;
  } catch {
    return null;
  }
}

export function lacksData(program) {
  const isDescribed = (input) => isObject(input) && "shape" in input && !("data" in input || "ref" in input);
  return isObject(program.inputs) && Object.values(program.inputs).some(isDescribed);
}

/** Return the text with `modes` added on top of the program's mode stack. `program` is the text's outline. */
export function withModes(text, program, modes) {
  const added = JSON.stringify(modes).slice(1, -1);
  const existing = program.modes;
  if (existing === undefined) {
    const end = text.lastIndexOf("}");
    return `${text.slice(0, end)}${Object.keys(program).length ? "," : ""}"modes":[${added}]}`;
  }
  if (existing !== null && !Array.isArray(existing)) return text;
  const [start, end] = spanOf(text, "modes");
  const prefix = existing?.length ? `${text.slice(start, end).trimEnd().slice(0, -1)},` : "[";
  return `${text.slice(0, start)}${prefix}${added}]${text.slice(end)}`;
}

/** Find where the value of a top-level field starts and ends. */
function spanOf(text, field) {
  let [depth, previous, start] = [0, null, null];
  for (const { 0: token, index } of text.matchAll(new RegExp(`${STRING}|[{}[\\]:,]`, "g"))) {
    if (depth === 1 && start !== null && (token === "," || token === "}")) return [start, index];
    if (depth === 1 && token === ":" && JSON.parse(previous) === field) start = index + 1;
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    previous = token;
  }
}
