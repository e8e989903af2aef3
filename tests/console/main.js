// The console in Chromium, against one real gateway. `scripts/console test` runs this.
const { after, before } = require("node:test");
const { start, stop } = require("./harness");

before(start);
after(stop);

require("./sign-in");
require("./playground");
require("./sandboxes");
require("./working");
require("./customers");
require("./administration");
require("./teams");
require("./reference");
require("./hosts");
require("./pages");
require("./many-tenants");
