// Write a curl command and Python code that repeat the page's request. They read the key from the environment.

import { absolute } from "./api.js";

const CONTROL = /[\0-\x1f\x7f]/g;

/** Write the curl command. `source` has the `name` of a local file, or the sample's `path` on the service. */
export function curlSnippet({ op, query, source, contentType, needsKey }) {
  const file = source.name === "-" ? "./-" : source.name; // curl takes a lone hyphen for its standard input
  const lines = [
    `curl -sS --fail-with-body --data-binary ${source.path ? "@-" : shellWord(`@${file}`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $TENSORD_API_KEY"'] : []),
    ...(source.format.isGzipped ? ["-H 'Content-Encoding: gzip'"] : []),
    `-H 'Content-Type: ${contentType}' -H 'Accept: text/csv'`,
    shellWord(absolute(`v1/ops/${op}?${new URLSearchParams(query)}`)),
  ];
  return (source.path ? `curl -sS ${shellWord(absolute(source.path))} |\n` : "") + lines.join(" \\\n  ");
}

export function pythonSnippet({ op, query, source, contentType, needsKey }) {
  const text = JSON.stringify; // a JSON string is also a Python string literal
  const parameters = Object.entries(query).map(([name, value]) => `${text(name)}: ${text(value)}`);
  const table = source.path
    ? `httpx.get(${text(absolute(source.path))}).content`
    : `pathlib.Path(${text(source.name)}).read_bytes()`;
  const modules = ["csv", "io", needsKey && "os", !source.path && "pathlib"].filter(Boolean);
  const key = needsKey ? '\nheaders["Authorization"] = "Bearer " + os.environ["TENSORD_API_KEY"]' : "";
  const gzip = source.format.isGzipped ? ', "Content-Encoding": "gzip"' : "";
  return `import ${modules.join(", ")}
import httpx

table = ${table}
headers = {"Content-Type": ${text(contentType)}${gzip}, "Accept": "text/csv"}${key}
reply = httpx.post(
    ${text(absolute(`v1/ops/${op}`))},
    params={${parameters.join(", ")}},
    headers=headers, content=table, timeout=300,
)
if reply.is_error:
    raise SystemExit(reply.text)
rows = list(csv.DictReader(io.StringIO(reply.text)))
print(rows[${query.reverse ? 0 : -1}])`;
}

/** Quote text for the shell. Control characters are escaped, since a terminal would act on them when pasted. */
function shellWord(text) {
  if (/^[\w@./-]+$/.test(text)) return text;
  const escaped = (character) => `'$'\\x${character.charCodeAt(0).toString(16).padStart(2, "0")}''`;
  return `'${text.replaceAll("'", () => "'\\''").replace(CONTROL, escaped)}'`;
}
