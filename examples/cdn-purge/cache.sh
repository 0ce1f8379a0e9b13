# Sourced by run.sh and load.sh, which set $here. Starts a fleet, an nginx cache and its agent.
# shellcheck shell=bash disable=SC2154,SC2034

PATH=$PATH:/usr/sbin
# shellcheck source=/dev/null
source "$here/../local-fleet.sh"

start_agent() {
    deltafan agent --token-file edge.token --edge cache-1 \
        --channel purges --dir purges --exec "'$here/purge.sh' cache" --exec-batch 1000 2>>agent.log &
    agent=$!
}

nginx -p "$PWD" -c "$here/nginx.conf" -e stderr 2>nginx.log &
wait_until test -e nginx.pid
deltafan token create --role edge --channel purges >edge.token 2>>cli.log
start_agent
