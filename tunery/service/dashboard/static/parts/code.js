import { html, useEffect, useMemo, useRef, useState } from "../lib/ui.js";

// Each builds on those before it.
const PRISM = ["core", "clike", "c", "cpp", "python", "llvm", "nasm", "bash"];
const LANGUAGES = { py: "python", cu: "cpp", ll: "llvm", s: "nasm", sh: "bash" };

let loading;
async function loadPrism() {
  window.Prism = { manual: true };
  for (const part of PRISM) await import(`../vendor/prismjs/prism-${part}.min.js`);
  // LLVM's assembly differs from NASM's in its comments.
  Prism.languages.nasm.comment = /(?:#\s|\/\/).*$/m;
  return Prism;
}

function elements(token) {
  if (typeof token === "string") return token;
  if (Array.isArray(token)) return token.map(elements);
  return html`<span class="token ${token.type}">${elements(token.content)}</span>`;
}

/** `kind` is a file's ending. */
export function Code({ title, text, kind, wraps }) {
  const [prism, setPrism] = useState();
  const [copied, setCopied] = useState();
  const block = useRef();
  useEffect(() => void (loading ??= loadPrism()).then(setPrism), []);
  const content = useMemo(
    () => (prism ? elements(prism.tokenize(text, prism.languages[LANGUAGES[kind]])) : text),
    [prism, text, kind],
  );
  function copy() {
    // Over plain HTTP there is no clipboard, and the text is left selected for the user.
    getSelection().selectAllChildren(block.current);
    navigator.clipboard?.writeText(text).then(() => setCopied(text));
  }
  return html`<div class="code ${wraps ? "wraps" : ""}">
    <div class="row spread">
      <small>${title}</small>
      <button type="button" onClick=${copy}>
        ${copied === text ? "Copied" : navigator.clipboard ? "Copy" : "Select"}
      </button>
    </div>
    <pre ref=${block} tabindex="0" role="group" aria-label=${title}><code>${content}</code></pre>
  </div>`;
}
