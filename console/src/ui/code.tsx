import type { ComponentChildren, VNode } from "preact";

const C_LIKE =
  "break case catch class const continue else false fn for func if import int let match mut new package private public return static struct switch true try use using var void while";
const KEYWORDS: Record<string, string | undefined> = {
  python:
    "and as async await break class continue def elif else except False finally for from if import in is lambda None not or pass raise return True try while with yield",
  javascript:
    "as async await break catch class const continue else export false for from function if import let new null of return throw true try while",
  bash: "case do done elif else esac export fi for function if in then until while",
};
const SLASH_COMMENTS = ["javascript", "typescript", "c", "cpp", "csharp", "go", "java", "php", "rust"];
const KINDS = ["comment", "string", "number", "keyword"];

/** Enough colour to read by. It is no parser. */
function highlight(code: string, language: string): ComponentChildren[] {
  const comment = SLASH_COMMENTS.includes(language) ? /\/\/.*/ : /(?<!\S)#.*/;
  const string = /"""[^]*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`[^`]*`/;
  const keyword = `\\b(?:${(KEYWORDS[language] ?? C_LIKE).replaceAll(" ", "|")})\\b`;
  const pieces = code.split(
    new RegExp(`(${comment.source})|(${string.source})|((?<![\\w.:])\\d[\\d_.]*)|(${keyword})`),
  );
  // `split` gives plain text, then each group's match, and so on.
  return pieces.map((text, at) => (text && at % 5 ? <span class={KINDS[(at % 5) - 1]}>{text}</span> : text));
}

export function Code({ code, language }: { code: string; language: string }): VNode {
  return (
    <pre class="code" tabIndex={0}>
      {highlight(code, language)}
    </pre>
  );
}

/** A see-through text area over its own coloured copy, so that editing is all the browser's. */
export function Editor({
  code,
  language,
  onChange,
}: {
  code: string;
  language: string;
  onChange: (code: string) => void;
}): VNode {
  const indent = (event: KeyboardEvent): void => {
    const area = event.target as HTMLTextAreaElement;
    if (event.key === "Escape")
      area.closest<HTMLElement>(".editor")?.nextElementSibling?.querySelector("button")?.focus();
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.isComposing) return;
    const line = area.value.slice(0, area.selectionStart).split("\n").at(-1) ?? "";
    const unit = language === "python" ? "    " : "  ";
    const text = { Tab: unit, Enter: `\n${/^\s*/.exec(line)?.[0]}${/[:{]$/.test(line) ? unit : ""}` }[
      event.key
    ];
    // Unlike setting the value, this can be undone.
    if (text && document.execCommand("insertText", false, text)) event.preventDefault();
  };
  return (
    <div class="editor">
      <pre class="lines" aria-hidden="true">
        {code.split("\n").map((_, at) => `${at + 1}\n`)}
      </pre>
      <div>
        <pre class="code" aria-hidden="true">
          {highlight(code, language)}
          {"\n"}
        </pre>
        <textarea
          aria-label="Code"
          value={code}
          wrap="off"
          spellcheck={false}
          autocapitalize="off"
          onKeyDown={indent}
          onInput={(event) => onChange(event.currentTarget.value)}
        />
      </div>
    </div>
  );
}
