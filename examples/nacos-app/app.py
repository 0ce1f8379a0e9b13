"""An application that knows only Nacos. It prints its settings, and again whenever they change."""

import asyncio
import os

from v2.nacos import ClientConfigBuilder, ConfigParam, NacosConfigService  # type: ignore[import-untyped]

DATA_ID, GROUP = "shop.properties", "DEFAULT_GROUP"


async def apply(_namespace: str, _group: str, _data_id: str, settings: str) -> None:
    print(settings.strip(), flush=True)


async def main() -> None:
    config = ClientConfigBuilder().server_address(os.environ["NACOS_ADDRESS"])
    config = config.username("shop").password(os.environ["NACOS_PASSWORD"])
    nacos = await NacosConfigService.create_config_service(config.build())
    await apply("", GROUP, DATA_ID, await nacos.get_config(ConfigParam(data_id=DATA_ID, group=GROUP)))
    await nacos.add_listener(DATA_ID, GROUP, apply)
    await asyncio.Future()


asyncio.run(main())
