// The request as JSON, and as code that sends it. Objects are lists of pairs here: JavaScript's own
// would reorder keys that look like numbers, and hide a repeated key that the server should refuse.

class Pairs {
  constructor(pairs) {
    this.pairs = pairs;
  }
}

// JSON as it was typed, since parsing it would also round large numbers.
class Typed {
  constructor(text) {
    try {
      JSON.parse(text);
    } catch (error) {
      throw new Error(`The state is not valid JSON: ${error.message}`);
    }
    this.text = text.trim();
  }
}

const JSON_SYNTAX = { nothing: "null", indent: "  ", typed: (text) => text };
const PYTHON_SYNTAX = { nothing: "None", indent: "    ", typed: (text) => `json.loads(${JSON.stringify(text)})` };
const KEY_VARIABLE = "TYPESAFE_API_KEY";

function write(value, syntax, margin = "") {
  if (value === null) return syntax.nothing;
  if (value instanceof Typed) return syntax.typed(value.text);
  if (Array.isArray(value)) return `[${value.map((item) => write(item, syntax)).join(", ")}]`;
  if (!(value instanceof Pairs)) return JSON.stringify(value);
  const inner = margin + syntax.indent;
  const lines = value.pairs.map(([key, item]) => `\n${inner}${JSON.stringify(key)}: ${write(item, syntax, inner)}`);
  return `{${lines.join(",")}\n${margin}}`;
}

const lines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

function option(line) {
  const [key, ...description] = line.split(": ");
  return [key.trim(), description.join(": ").trim() || null];
}

function question({ name, type, instructions, criteria }) {
  const fields = [["type", type]];
  if (instructions.trim()) fields.push(["instructions", instructions]);
  if (type === "choice") fields.push(["criteria", new Pairs(lines(criteria).map(option))]);
  if (type === "score") fields.push(["criteria", lines(criteria)]);
  return [name, new Pairs(fields)];
}

const stateOf = (form) => (form.isJson ? new Typed(form.state) : form.state);
const questionsOf = (form) => new Pairs(form.questions.map(question));
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function body(form) {
  return write(new Pairs([["state", stateOf(form)], ["questions", questionsOf(form)]]), JSON_SYNTAX);
}

// The key itself stays out of both: snippets get pasted into chats and repositories.
export const snippets = {
  curl: (form, base) =>
    [
      `curl ${shellWord(`${base}/v1/systemone`)}`,
      "-H 'Content-Type: application/json'",
      ...(form.key ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
      `-d ${shellWord(body(form))}`,
    ].join(" \\\n  "),

  python: (form, base) =>
    `${form.isJson ? "import json\n\n" : ""}from typesafe_sdk import TypeSafeClient

state = ${write(stateOf(form), PYTHON_SYNTAX)}
questions = ${write(questionsOf(form), PYTHON_SYNTAX)}

${form.key ? `# The key comes from ${KEY_VARIABLE}.\n` : ""}client = TypeSafeClient(base_url=${JSON.stringify(base)}${form.key ? "" : ', api_key="unused"'}, timeout=120)
print(client.system_one(state, questions).model_dump_json(indent=2))`,
};
