// Nacos's own Node client, over HTTP. Usage: URL PASSWORD USER. It prints each value of app.yaml.
// NacosConfigClient wraps this class, to share it between processes through a fixed local port.
const { DataClient } = require("nacos-config");

const [url, password, username] = process.argv.slice(2);
const serverAddr = new URL(url).host;
const client = new DataClient({ serverAddr, username, password, cacheDir: process.cwd() });
client.on("error", (error) => console.error(error.message));
client.subscribe({ dataId: "app.yaml", group: "DEFAULT_GROUP" }, (content) =>
  console.log("value", JSON.stringify(content || null)),
);
