// The npm package ctrip-apollo-client. Usage: URL SECRET. It prints each value of the property app.yaml.
const { CtripApolloClient } = require("@lvgithub/ctrip-apollo-client");

const [metaServerUrl, accessKey] = process.argv.slice(2);
const client = new CtripApolloClient({
  metaServerUrl,
  accessKey,
  appId: "shop",
  clusterName: "eu",
  // It takes a dot in a key for a level.
  onChange: ({ application }) =>
    application && console.log("value", JSON.stringify(application.configurations.app?.yaml ?? null)),
});
client.ready().catch((error) => console.error(error.message));
