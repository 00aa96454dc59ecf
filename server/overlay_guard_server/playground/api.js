// The server's API. Every failure but a cancellation becomes an ApiError with a readable message.

// A proxy may serve the page under a path prefix, with or without a trailing slash.
const API_URL = `${location.origin}${location.pathname.replace(/\/?$/, "/")}v1/`;
const MAX_BUSY_RETRIES = 30;

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function waitSeconds(seconds, signal) {
  const timeout = AbortSignal.timeout(seconds * 1000);
  return new Promise((resolve) => {
    for (const each of [timeout, signal]) each?.addEventListener("abort", resolve, { once: true });
  });
}

/** Send a request. While the queue is full (429), call `onBusy` and retry. */
async function callApi(path, { body, key, signal, onBusy }) {
  const options = {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  };
  for (let retryCount = 0; ; retryCount++) {
    const response = await fetch(API_URL + path, options).catch(() => {
      throw new ApiError("The server cannot be reached. Check that it is running, then try again.");
    });
    if (response.ok) return response;
    const problem = await response.json().catch(() => null);
    if (response.status !== 429 || retryCount === MAX_BUSY_RETRIES) {
      const fallback = `The server or its proxy answered with status ${response.status}. Try again.`;
      throw new ApiError(problem?.error?.message ?? fallback, response.status);
    }
    onBusy?.();
    await waitSeconds(Number(response.headers.get("Retry-After")) || 1, signal);
  }
}

async function fetchJson(path, options) {
  const response = await callApi(path, options);
  return response.json().catch(() => {
    throw new ApiError("The response is incomplete or not JSON. Check the proxy, then try again.");
  });
}

/** Yield the JSON events of a streamed completion. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost, so the answer is incomplete.");
    const blocks = (pending + value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks.filter((each) => each.startsWith("data: "))) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  }
}
