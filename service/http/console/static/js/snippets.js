// Calls to copy, written for this server as the browser reaches it.

import { fill, h } from "./dom.js";
import { card, choices, command } from "./parts.js";

export function callsCard(reference, call, server) {
  const snippets = {
    curl: curl(reference, call, server),
    Python: python(reference, call, server),
    grpcurl: grpcurl(reference, call, server),
  };
  const shown = h("div", command(snippets.curl));
  const choose = choices("Client", Object.keys(snippets), "curl", (name) => fill(shown, command(snippets[name])));
  return card(
    "Call it",
    choose,
    shown,
    server.token && h("p.quiet.small", "Put the server's token in CNNREG_TOKEN first."),
  );
}

const grpcAddress = (server) => `${location.hostname}:${server.grpc_port}`;
const bearer = (server) => server.token && '-H "Authorization: Bearer $CNNREG_TOKEN"';
const words = (separator, ...parts) => parts.filter(Boolean).join(separator);

function curl(reference, call, server) {
  const url = new URL(`v1/models/${reference}/${call}`, location.href);
  const identity = server.client_certificates && "--cert client.pem --key client.key";
  return words(" ", "curl", server.tls && "--cacert ca.pem", identity, bearer(server), "--data-binary @cat.jpg", url);
}

function python(reference, call, server) {
  const options = words(
    ", ",
    `"${grpcAddress(server)}"`,
    server.tls && 'ca="ca.pem"',
    server.client_certificates && 'certificate="client.pem", key="client.key"',
    server.token && 'token=os.environ["CNNREG_TOKEN"]',
  );
  return `${server.token ? "import os\n\n" : ""}from cnnreg import Client

with Client(${options}) as client:
    print(client.${call}("${reference}", "cat.jpg"))`;
}

function grpcurl(reference, call, server) {
  const identity = server.client_certificates && "-cert client.pem -key client.key";
  const options = words(" ", server.tls ? "-cacert ca.pem" : "-plaintext", identity, bearer(server));
  const method = call[0].toUpperCase() + call.slice(1);
  return `printf '{"model": "${reference}", "images": ["%s"]}' "$(base64 < cat.jpg | tr -d '\\n')" |
    grpcurl ${options} -d @ ${grpcAddress(server)} cnnreg.v1.Classifier/${method}`;
}
