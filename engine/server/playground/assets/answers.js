// A reply as elements. Strings only ever become text nodes, so users' text stays text.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const READINGS = {
  noul: (answer) => ({
    rows: [["yes", answer.noul], ["no", 1 - answer.noul]],
    summary: "",
  }),
  choice: (answer) => ({
    rows: Object.entries(answer.probabilities).sort((a, b) => b[1] - a[1]),
    summary: `confidence ${answer.confidence.toFixed(2)}`,
  }),
  score: (answer) => ({
    rows: Object.entries(answer.probabilities).map(([level, p]) => [`${level} · ${answer.legend[level]}`, p]),
    summary: `score ${answer.score.toFixed(2)} · confidence ${answer.confidence.toFixed(2)}`,
  }),
};

function bar(label, probability, isTop) {
  const fill = element("span", "fill");
  fill.style.width = `${100 * probability}%`;
  return element(
    "div",
    isTop ? "bar top" : "bar",
    element("span", "label", label),
    element("span", "track", fill),
    element("span", "percent", `${(100 * probability).toFixed(1)}%`),
  );
}

function card({ name, instructions }, answer) {
  const { rows, summary } = READINGS[answer.type](answer);
  const top = Math.max(...rows.map(([, probability]) => probability));
  return element(
    "article",
    "answer",
    element("h3", "", element("code", "", name), instructions, element("small", "", summary)),
    ...rows.map(([label, probability]) => bar(label, probability, probability === top)),
  );
}

const figure = (name, value) => element("div", "", element("dt", "", name), element("dd", "", value));
const milliseconds = (time) => `${time.toFixed(time < 100 ? 1 : 0)} ms`;

export function answers(questions, reply, { server, total }) {
  return [
    element(
      "dl",
      "figures",
      figure("server", milliseconds(server)),
      figure("round trip", milliseconds(total)),
      figure("tokens", reply.usage.input_tokens.toLocaleString("en")),
      figure("cached", reply.usage.x_cached_tokens.toLocaleString("en")),
    ),
    ...questions.map((question) => card(question, reply.answers[question.name])),
    element("p", "hint", reply.model),
  ];
}

export function failure(message) {
  const node = element("p", "failure", message);
  node.role = "alert";
  return node;
}
