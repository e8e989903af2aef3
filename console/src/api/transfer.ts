import { PROOF_HEADER, proof, refusal, send, unreachable } from "./client";

const EXISTS = 412;

/** Returns whether it was stored. Not by `fetch`, which tells nothing of an upload's progress. */
export function upload(
  url: string,
  file: Blob,
  replaces: boolean,
  onProgress: (share: number) => void,
): Promise<boolean> {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", url);
    request.setRequestHeader(PROOF_HEADER, proof());
    if (!replaces) request.setRequestHeader("If-None-Match", "*");
    request.upload.onprogress = ({ loaded, total }) => onProgress(total ? loaded / total : 1);
    request.onerror = () => reject(unreachable());
    request.onload = () =>
      request.status < 300 || request.status === EXISTS
        ? resolve(request.status !== EXISTS)
        : reject(refusal(request.status, request.responseText));
    request.send(file);
  });
}

export async function download(url: string, name: string): Promise<void> {
  // A blob has the console's origin, so it gets a type that no browser renders.
  const blob = new Blob([await (await send("GET", url)).blob()], { type: "application/octet-stream" });
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(blob),
    download: name,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
