// Points Superserve's JavaScript SDK at a Simmer gateway. Written by `simmer env superserve`.
//
// The SDK sends commands, files and tokens to its vendor whatever its base URL is. It uses the
// global fetch and WebSocket, so those are wrapped. Any other way to the vendor's sandboxes fails.
"use strict";

const dns = require("dns");

const NOT_PRELOADED = "http://simmer-preload-is-missing.invalid";
const VENDOR = /(^|[.-])sandbox\.superserve\.ai\.?$/i;
const { SIMMER_URL, SIMMER_PREVIEW_DOMAIN, SUPERSERVE_BASE_URL } = process.env;

function redirect(address) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return address;
  }
  const [gateway, rest] = [SIMMER_URL.replace(/\/+$/, ""), url.pathname + url.search];
  if (url.origin === NOT_PRELOADED) return gateway + rest;
  if (!VENDOR.test(url.hostname)) return address;
  const base = url.protocol === "wss:" ? gateway.replace(/^http/, "ws") : gateway;
  const [label] = url.hostname.split(".");
  if (label.startsWith("boxd-")) return `${base}/sandboxes/${label.slice(5)}${rest}`;
  if (/^\d+-/.test(label))
    return `${new URL(base).protocol}//${label}.${SIMMER_PREVIEW_DOMAIN}${rest}`;
  return base + rest;
}

function refuseVendor(lookUp, fail) {
  const guarded = function (name, ...rest) {
    if (!VENDOR.test(name)) return lookUp.call(this, name, ...rest);
    return fail(new Error(`Simmer cannot redirect this call to ${name}, so it is refused`), rest);
  };
  return Object.defineProperties(guarded, Object.getOwnPropertyDescriptors(lookUp));
}

if (SIMMER_URL && SUPERSERVE_BASE_URL === NOT_PRELOADED) {
  const { fetch, WebSocket } = globalThis;
  if (fetch) {
    globalThis.fetch = (target, options) => {
      const address = target?.url ?? target;
      const moved = redirect(address);
      if (moved === address) return fetch(target, options);
      return fetch(target.url ? new Request(moved, target) : moved, options);
    };
  }
  if (WebSocket) {
    globalThis.WebSocket = new Proxy(WebSocket, {
      construct: (real, [address, ...rest], kind) =>
        Reflect.construct(real, [redirect(address), ...rest], kind),
    });
  }
  dns.lookup = refuseVendor(dns.lookup, (error, rest) => process.nextTick(rest.at(-1), error));
  dns.promises.lookup = refuseVendor(dns.promises.lookup, (error) => Promise.reject(error));
}
