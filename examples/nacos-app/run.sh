#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export DELTAFAN_NACOS=127.0.0.1:0
# shellcheck source=/dev/null
source "$here/../local-fleet.sh"
channel=nacos.public.DEFAULT_GROUP

all_have() { for app in "${@:2}"; do wait_until grep "$1" "$app.out"; done; }
has_status() { deltafan status $channel | grep "$1"; }
show() { for app in canary web-1 web-2; do echo "  $app: $(tail -n 1 $app.out)"; done; }

echo "The export goes in. The application gets another address and password, and no other change."
deltafan push $channel "$here/export/DEFAULT_GROUP" >>cli.log 2>&1
NACOS_ADDRESS=$(address nacos relay.out)
NACOS_PASSWORD=$(deltafan token create --role edge --channel 'nacos.public.*' 2>>cli.log)
export NACOS_ADDRESS NACOS_PASSWORD no_proxy='*' no_grpc_proxy=127.0.0.1
for app in canary web-1 web-2; do
    # The client takes its labels from this variable, and keeps its copy and its log under HOME.
    nacos_app_conn_labels="env=${app%-*}" HOME=$PWD/$app python3 "$here/app.py" >$app.out 2>$app.log &
done
wait_until has_status '3 of 3 edges acked'
show

echo "A change goes to the canary first."
deltafan put $channel shop.properties discount=10 --rollout env=canary,100% --bake 1h >>cli.log 2>&1 &
all_have discount=10 canary
wait_until has_status '2 held'
show

echo "Then to everyone, and the wait returns."
deltafan rollout promote $channel >>cli.log 2>&1
all_have discount=10 web-1 web-2
deltafan rollout promote $channel >>cli.log 2>&1
deltafan status $channel --wait 100 2>>cli.log | sed -n '1s/^/  /p'
show
