"""Nacos's own Python client, over gRPC. Usage: URL PASSWORD ENV [CA CERT KEY].

It prints each value of app.yaml, and what it is told of the calls that a relay refuses.
"""

import asyncio
import json
import os
import sys

from v2.nacos import ClientConfigBuilder, ConfigParam, NacosConfigService, NacosException, TLSConfig


async def show(_namespace, _group, _data_id, content):
    print("value", json.dumps(content or None, ensure_ascii=False), flush=True)


async def main(url, password, env, *tls):
    config = ClientConfigBuilder().server_address(url).username("shop").password(password)
    config = config.app_conn_labels({"env": env}).cache_dir(os.getcwd()).log_dir(os.getcwd())
    if tls:
        config = config.tls_config(TLSConfig(True, True, *tls))
    service = await NacosConfigService.create_config_service(config.build())
    app = ConfigParam(data_id="app.yaml", group="DEFAULT_GROUP", content="mine")
    while True:
        try:
            await show(None, None, None, await service.get_config(app))
            break
        except NacosException as error:
            print("a busy machine is late:", error.message, file=sys.stderr)
            await asyncio.sleep(0.2)
    await service.add_listener(app.data_id, app.group, show)
    for call in [service.publish_config(app), service.get_config(ConfigParam(data_id="a", group="no good"))]:
        try:
            await call
        except NacosException as error:
            print("refused", error.message, flush=True)
    await asyncio.Future()


asyncio.run(main(*sys.argv[1:]))
