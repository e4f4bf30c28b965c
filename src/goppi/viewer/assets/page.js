"use strict";
const main = document.querySelector("main");
const all = (selector) => [...main.querySelectorAll(selector)];
const FIELDS = "input:not([type=checkbox]), textarea, select";
let served = main.innerHTML;

function prepare() {
  for (const time of all("time")) time.textContent = new Date(time.dateTime).toLocaleString("sv-SE");
  // The first click of a double click decides a call. The second must not decide the call that takes its place.
  for (const button of all("form.decision button")) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), 500);
  }
}

// j and k are matched by their place on the keyboard, so that they also work while it types Hangul.
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches(FIELDS)) return;
  const step = { KeyJ: 1, KeyK: -1 }[event.code];
  if (step) {
    const rows = all("[data-row]");
    const here = rows.findIndex((row) => (row.closest("tr") ?? row).contains(document.activeElement));
    const next = here < 0 ? rows.find((row) => row.getBoundingClientRect().top >= 0) : rows[here + step];
    next?.focus();
  } else if (event.key === "/" && document.querySelector("#news")) {
    event.preventDefault();
    const search = document.querySelector("#search");
    if (search) search.select();
    else location.href = "./#search";
  }
});

function isInUse() {
  const edited = (input) => input.value !== input.defaultValue || input.checked !== input.defaultChecked;
  const chosen = all("option").some((option) => option.index && option.selected !== option.defaultSelected);
  const typing = all("input").some(edited) || document.activeElement.matches(FIELDS);
  const clicking = main.matches(":active"); // A click is lost if its element is replaced while the button is down.
  return chosen || typing || clicking || !getSelection().isCollapsed;
}

function replace(fresh) {
  const open = all("details[open][id]").map((details) => details.id);
  const focusable = () => all("a[href], summary, button, [data-row]");
  const name = (element) => element.closest("[id]").id + element.tagName + element.getAttribute("href");
  const focused = focusable().includes(document.activeElement) && name(document.activeElement);
  served = main.innerHTML = fresh.innerHTML;
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  focusable().find((element) => name(element) === focused)?.focus({ preventScroll: true });
  prepare();
}

async function refresh() {
  const news = document.querySelector("#news");
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) {
    news.textContent = "Not connected";
    return;
  }
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  const changed = fresh.innerHTML !== served;
  // A page with a decision form is never replaced, because another call's Approve button could end up under the pointer.
  const frozen = changed && main.querySelector("form.decision");
  const text = frozen ? "This page has changed: reload it" : "Live";
  if (news.textContent !== text) news.textContent = text;
  news.classList.toggle("stale", Boolean(frozen));
  if (changed && !frozen && !isInUse()) replace(fresh);
  if (!main.hasAttribute("data-live")) news.textContent = "";
}

async function follow() {
  for (let took = 0; main.hasAttribute("data-live"); ) {
    await new Promise((done) => setTimeout(done, Math.max(1000, 10 * took))); // A slow page is fetched less often.
    const began = performance.now();
    if (!document.hidden) await refresh().catch(console.error);
    took = Math.min(performance.now() - began, 3000);
  }
}

// The cookie works only in one folder, and a bookmark or a colleague's link has another folder or none.
// So the folder is remembered in localStorage, which servers on other ports cannot read.
function findFolder() {
  const [, base, folder, page] = location.pathname.match(/^(.*?\/)(~[0-9a-f]{24}\/)?([^/]*)$/);
  const key = `goppi ${base}`;
  if (document.body.hasAttribute("data-signed-in")) localStorage.setItem(key, folder);
  const mine = document.querySelector("#sign-in") && page !== "sign-in" && localStorage.getItem(key);
  if (mine && mine !== folder) location.replace(location.origin + base + mine + page + location.search + location.hash);
}

prepare();
follow();
findFolder();
