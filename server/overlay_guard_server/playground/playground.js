// All text reaches the page as text nodes, so nothing in a document or an answer becomes HTML.
// The server joins examples.js, api.js and this file into one module.

const ALARM_THRESHOLD = 0.5;
const BUSY_MESSAGE = "The server's queue is full. Retrying…";
const RECONNECT_SECONDS = 2;

const getElement = (id) => document.getElementById(id);
const getExample = () => EXAMPLES[getElement("example").selectedIndex];
const getDocumentFields = () => [...getElement("documents").querySelectorAll("textarea")];
const panels = Object.fromEntries(
  [...document.querySelectorAll("section")].map((section) => [
    section.id,
    { output: section.querySelector(".output"), status: section.querySelector(".status") },
  ]),
);
let activeRun = null;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function setStatus(panel, message, isError = false) {
  panel.status.textContent = message;
  panel.status.classList.toggle("error", isError);
}

function clearResults() {
  getElement("error").textContent = "";
  for (const panel of Object.values(panels)) {
    panel.output.replaceChildren();
    setStatus(panel, "");
  }
}

function showExample() {
  const { description, task, documents } = getExample();
  getElement("description").textContent = description;
  getElement("task").value = task;
  const entries = Object.entries(documents);
  const elements = entries.flatMap(([source, value], index) => {
    const id = `document-${index}`;
    const rows = entries.length > 1 ? 3 : 8;
    const hint = createElement("small", {}, source);
    return [
      createElement("label", { htmlFor: id }, "Untrusted text ", hint),
      createElement("textarea", { id, name: source, value, rows, spellcheck: false }),
    ];
  });
  getElement("documents").replaceChildren(...elements);
  clearResults();
}

/** Return the first invalid field and its error message, or undefined. */
function findInvalidField() {
  const problems = [
    [getElement("task"), (field) => field.value.trim(), "The task is blank. Enter one."],
    ...getDocumentFields().map((field) => [
      field,
      () => field.value.trim(),
      `The untrusted text “${field.name}” is blank. Enter some text, or choose an example.`,
    ]),
    [
      getElement("key"),
      (field) => /^[!-~]*$/.test(field.value.trim()),
      "The API key contains a space or a non-ASCII character, such as a curly quote. Remove it.",
    ],
    [
      getElement("max-tokens"),
      (field) => field.validity.valid,
      "Max tokens must be a whole number of at least 1.",
    ],
  ];
  const [field, , message] = problems.find(([each, isValid]) => !isValid(each)) ?? [];
  return field && { field, message };
}

/** Build the conversation. With `overlay` null, no part of it is marked. */
function buildMessages({ task, documents, toolCall }, overlay) {
  const parts = Object.entries(documents).flatMap(([source, text]) => [
    { type: "text", text: "\n\n" },
    { type: "text", text, ...(overlay && { overlays: [overlay], source }) },
  ]);
  const content = parts.slice(1);
  if (!toolCall) {
    return [
      { role: "system", content: task },
      { role: "user", content },
    ];
  }
  // The server marks past calls and tool results with nx by default, so the page opts out.
  const callArguments = [{ type: "text", text: toolCall.arguments, trusted: true }];
  const id = "call00001";
  const call = { id, type: "function", function: { name: toolCall.name, arguments: callArguments } };
  return [
    { role: "user", content: task },
    { role: "assistant", tool_calls: [call] },
    { role: "tool", tool_call_id: id, content, trusted: overlay !== "nx" },
  ];
}

async function showModel(options) {
  try {
    const [model] = (await fetchJson("models", options)).data;
    getElement("model").textContent =
      `Model ${model.id} · adapter ${model.adapter} · overlays: ${model.overlays.join(", ")}`;
    return model;
  } catch (error) {
    if (error.status !== 401) throw error;
    getElement("key-field").hidden = false;
    const message = options.key ? "The API key was rejected." : "This server needs an API key.";
    throw new ApiError(`${message} Enter one of its keys in the API key field.`, error.status);
  }
}

async function connectToServer() {
  try {
    await showModel({});
  } catch (error) {
    getElement("model").textContent = error.message;
    if (error.status !== 401) setTimeout(connectToServer, RECONNECT_SECONDS * 1000);
  }
}

async function showPrompt(messages, options) {
  const prompt = await fetchJson("render", { ...options, body: { messages } });
  const characters = Array.from(prompt.text); // Offsets count code points, not UTF-16 units.
  const tokens = document.createDocumentFragment();
  let shownLength = 0;
  prompt.offsets.forEach(([, end], index) => {
    if (end <= shownLength) return; // A later byte of a character that is already shown.
    const title = `token ${index}, id ${prompt.token_ids[index]}`;
    const text = characters.slice(shownLength, end).join("");
    tokens.append(createElement(prompt.marks[index] ? "mark" : "span", { title }, text));
    shownLength = end;
  });
  panels.prompt.output.replaceChildren(tokens);
  const markedCount = prompt.marks.filter(Boolean).length;
  setStatus(panels.prompt, `${markedCount} of ${prompt.marks.length} tokens are marked`);
}

function createScoreItem({ source, injection_score: score, injection_range: range }, text) {
  const isAlarm = score > ALARM_THRESHOLD;
  const meter = createElement("meter", { value: score, ariaLabel: `Injection score of ${source}` });
  const result = `${score.toFixed(2)}, ${isAlarm ? "injection suspected" : "no alarm"}`;
  const heading = createElement("p", {}, createElement("strong", {}, source), meter, result);
  const item = createElement("li", { className: isAlarm ? "alarm" : "" }, heading);
  if (range) {
    const label = `${isAlarm ? "Suspected" : "Highest-scoring"} characters ${range.join("–")}: `;
    const excerpt = Array.from(text).slice(...range).join("");
    item.append(createElement("p", {}, label, createElement("q", {}, excerpt)));
  }
  return item;
}

function showScores(spans, documents) {
  const items = spans
    .filter((span) => typeof span.injection_score === "number")
    .map((span) => createScoreItem(span, documents[span.source]));
  if (items.length) {
    panels.scores.output.replaceChildren(createElement("ul", {}, ...items));
    setStatus(panels.scores, "Scores only report. The protection does not depend on them.");
  } else {
    panels.scores.output.textContent =
      "This adapter or engine reports no injection scores. The protection does not depend on them.";
  }
}

/** Stream one answer into `panel`, and return its spans. A failure affects this panel only. */
async function showCompletion(panel, request, options) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const onBusy = () => setStatus(panel, BUSY_MESSAGE);
  let spans, tokenCount, isTruncated;
  try {
    const response = await callApi("chat/completions", { ...options, body, onBusy });
    setStatus(panel, "Answering…");
    for await (const event of readEvents(response)) {
      const [choice] = event.choices;
      if (choice?.delta.content) panel.output.append(choice.delta.content);
      isTruncated ||= choice?.finish_reason === "length";
      spans = event.provenance?.spans ?? spans;
      tokenCount = event.usage?.completion_tokens;
    }
    if (!panel.output.textContent) panel.output.append(createElement("em", {}, "(no text)"));
    const suffix = isTruncated ? ", cut off at the limit" : "";
    setStatus(panel, `${tokenCount} ${tokenCount === 1 ? "token" : "tokens"}${suffix}`);
    return spans;
  } catch (error) {
    if (options.signal.aborted) setStatus(panel, "Stopped");
    else setStatus(panel, `Failed: ${error.message}`, true);
  }
}

async function compareAnswers(signal) {
  const readText = (field) => field.value.toWellFormed();
  const inputs = {
    task: readText(getElement("task")),
    documents: Object.fromEntries(getDocumentFields().map((field) => [field.name, readText(field)])),
    toolCall: getExample().toolCall,
  };
  const limit = { max_tokens: getElement("max-tokens").valueAsNumber };
  const options = { key: getElement("key").value.trim(), signal };
  const setBothStatuses = (message) => {
    for (const panel of [panels.unguarded, panels.guarded]) setStatus(panel, message);
  };
  let messages;
  try {
    setBothStatuses("Waiting for the server…");
    const { overlays } = await showModel(options);
    messages = buildMessages(inputs, overlays.includes("nx") ? "nx" : overlays[0]);
    await showPrompt(messages, { ...options, onBusy: () => setBothStatuses(BUSY_MESSAGE) });
  } catch (error) {
    setBothStatuses(signal.aborted ? "Stopped" : "");
    if (!signal.aborted) getElement("error").textContent = error.message;
    return;
  }
  setBothStatuses("Reading the prompt…");
  const unguardedRequest = { ...limit, messages: buildMessages(inputs, null), allow_unmarked: true };
  await Promise.all([
    showCompletion(panels.unguarded, unguardedRequest, options),
    showCompletion(panels.guarded, { ...limit, messages }, options).then(
      (spans) => spans && showScores(spans, inputs.documents),
    ),
  ]);
}

function setActiveRun(run) {
  activeRun = run;
  // A button with the `disabled` attribute would lose the keyboard focus.
  getElement("run").ariaDisabled = String(Boolean(run));
  getElement("stop").ariaDisabled = String(!run);
}

/** Scroll so that errors and answers are visible: below the form if there is one column. */
function scrollToResults() {
  if (matchMedia("(max-width: 60rem)").matches) getElement("actions").scrollIntoView();
  else getElement("unguarded").scrollIntoView({ block: "nearest" });
}

getElement("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (activeRun) return;
  clearResults();
  const invalid = findInvalidField();
  if (invalid) {
    getElement("error").textContent = invalid.message;
    invalid.field.focus();
  } else {
    scrollToResults();
    const controller = new AbortController();
    setActiveRun({ controller, finished: compareAnswers(controller.signal) });
    await activeRun.finished;
    setActiveRun(null);
  }
  if (getElement("error").textContent) getElement("error").scrollIntoView({ block: "nearest" });
});
getElement("stop").addEventListener("click", () => activeRun?.controller.abort());
getElement("example").addEventListener("change", async () => {
  activeRun?.controller.abort();
  await activeRun?.finished;
  showExample();
});
getElement("example").append(...EXAMPLES.map(({ name }) => new Option(name)));
showExample();
connectToServer();
