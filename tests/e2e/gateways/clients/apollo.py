"""The PyPI package apollocfg. Usage: URL SECRET. It prints each value of the property app.yaml."""

import json
import sys
import threading

from apollocfg import ApolloClient

url, secret = sys.argv[1:3]
client = ApolloClient("shop", meta_server=url, cluster="eu", access_key_secret=secret, poll_interval=0.2)


def show(*_):
    print("value", json.dumps(client.get_value("app.yaml"), ensure_ascii=False), flush=True)


client.register_callback(show)
client.start()
# If the first read was too slow, the callback has the value.
if client.get_value("app.yaml"):
    show()
threading.Event().wait()
