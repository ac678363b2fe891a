// The form, and what its buttons do.

import { answers, failure } from "./answers.js";
import { body, snippets } from "./request.js";

const TYPES = {
  noul: { title: "Yes/no" },
  choice: { title: "Choice", hint: "One option a line, as name or name: description" },
  score: { title: "Score", hint: "One level a line, lowest first" },
};
const EXAMPLE = [
  ["noul", "churn", "Is the customer about to leave?"],
  ["choice", "team", "Which team should take this?", "billing: Charges and refunds\nsupport: Faults in the product\nsales"],
  ["score", "urgency", "How urgent is it?", "can wait\nthis week\ntoday"],
];

const $ = (selector, within = document) => within.querySelector(selector);
const base = new URL(".", location).href.slice(0, -1);
let asking = new AbortController();

function addQuestion(type, name, instructions = "", criteria = "") {
  const node = $("#question").content.firstElementChild.cloneNode(true);
  const { title, hint } = TYPES[type];
  node.dataset.type = type;
  $(".type", node).textContent = title;
  $(".name", node).value = name;
  $(".instructions", node).value = instructions;
  Object.assign($(".criteria", node), { value: criteria, placeholder: hint, ariaLabel: hint, hidden: !hint });
  $(".remove", node).onclick = () => {
    node.remove();
    showCode();
  };
  $("#questions").append(node);
  return node;
}

function readForm() {
  return {
    key: $("#key").value.trim(),
    state: $("#state").value,
    isJson: $("#format").value === "json",
    questions: [...$("#questions").children].map((node) => ({
      type: node.dataset.type,
      name: $(".name", node).value,
      instructions: $(".instructions", node).value,
      criteria: $(".criteria", node).value,
    })),
  };
}

function unusedName() {
  const taken = new Set(readForm().questions.map(({ name }) => name));
  let number = 1;
  while (taken.has(`q${number}`)) number++;
  return `q${number}`;
}

function showCode() {
  $("#copy").textContent = "Copy";
  try {
    $("#code").textContent = snippets[$("#language").value](readForm(), base);
  } catch (error) {
    $("#code").textContent = error.message;
  }
}

function explain({ detail }) {
  if (detail.error_type === "authentication_error") return "Enter a valid API key at the top of the page.";
  return detail.message ?? detail.map(({ loc, msg }) => `${loc.slice(1).join(".") || "request"}: ${msg}`).join("\n");
}

async function fetchAnswers(form, signal) {
  const headers = { "content-type": "application/json", ...(form.key && { authorization: `Bearer ${form.key}` }) };
  const started = performance.now();
  const response = await fetch(`${base}/v1/systemone`, { method: "POST", headers, body: body(form), signal });
  const reply = await response.json();
  if (!response.ok) throw new Error(explain(reply));
  const server = Number(response.headers.get("server-timing").split("dur=")[1]);
  return answers(form.questions, reply, { server, total: performance.now() - started });
}

async function ask() {
  asking.abort(); // which also stops the server's work on it
  asking = new AbortController();
  const { signal } = asking;
  $("#result").ariaBusy = "true";
  const shown = await fetchAnswers(readForm(), signal).catch((error) => [failure(error.message)]);
  if (signal.aborted) return;
  $("#result").replaceChildren(...shown);
  $("#result").ariaBusy = "false";
}

$("#request").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("#copy").onclick = () => {
  // navigator.clipboard is missing on plain HTTP beyond localhost, which is how this server is often reached.
  getSelection().selectAllChildren($("#code"));
  if (document.execCommand("copy")) $("#copy").textContent = "Copied";
};
for (const button of document.querySelectorAll("[data-add]")) {
  button.onclick = () => {
    $(".instructions", addQuestion(button.dataset.add, unusedName())).focus();
    showCode();
  };
}
document.oninput = document.onchange = showCode;
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#request").requestSubmit();
};

for (const question of EXAMPLE) addQuestion(...question);
showCode();
