// Enhances the server-rendered pages: theme, shortcuts, progress polling and live validation.
"use strict";

const THEME_KEY = "amqp-gate-theme";
const POLL_INTERVAL_MS = 500;
const VALIDATION_DELAY_MS = 250;
const root = document.documentElement;

// This runs before the body is parsed, so that the page is never painted in the other theme.
if (localStorage.getItem(THEME_KEY)) root.dataset.theme = localStorage.getItem(THEME_KEY);

function toggleTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME_KEY, root.dataset.theme);
}

async function fetchDocument(url, options) {
  const response = await fetch(url, options);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Updates the [data-poll] element, and reloads the page once its state has changed.
async function pollProgress() {
  const element = document.querySelector("[data-poll]");
  if (!element) return;
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  try {
    const update = (await fetchDocument(element.dataset.url)).querySelector("[data-poll]");
    if (update?.dataset.poll === element.dataset.poll) {
      element.replaceWith(update);
    } else if (element.dataset.poll === "rescan") {
      // A reload would discard what the user has typed or revealed.
      element.textContent = "A newer snapshot is ready. Reload to see it.";
      if (document.querySelector("[data-reload]") && !isTyping()) location.reload();
      return;
    } else {
      return location.reload();
    }
  } catch {
    element.textContent = "The console does not respond. Retrying…";
  }
  pollProgress();
}

// Posts the form after each change, and shows the #validation element of the response.
function validateWhileTyping(form) {
  let timer, controller;
  async function validateForm() {
    controller = new AbortController();
    const options = { method: "POST", body: new URLSearchParams(new FormData(form)) };
    const output = document.getElementById("validation");
    try {
      const page = await fetchDocument(form.dataset.validate, { ...options, signal: controller.signal });
      const result = page.querySelector("#validation, [role=alert]");
      output.replaceChildren(...(result?.childNodes ?? ["The session has expired. Log in again."]));
    } catch (error) {
      if (error.name !== "AbortError") output.textContent = "The console does not respond.";
    }
  }
  form.addEventListener("input", () => {
    clearTimeout(timer);
    controller?.abort();
    timer = setTimeout(validateForm, VALIDATION_DELAY_MS);
  });
}

function isTyping() {
  return document.activeElement.matches("input, textarea, select");
}

function handleShortcut(event) {
  if (isTyping() || event.ctrlKey || event.metaKey || event.altKey) return;
  const links = [...document.querySelectorAll("a.row-link")];
  const index = links.indexOf(document.activeElement);
  const targets = {
    "/": document.querySelector("input[type=search]"),
    j: links[index + 1],
    k: links[index - 1],
  };
  if (targets[event.key]) {
    event.preventDefault();
    targets[event.key].focus();
  }
}

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", toggleTheme);
  document.addEventListener("keydown", handleShortcut);
  document.querySelectorAll("form[data-validate]").forEach(validateWhileTyping);
  pollProgress();
});
