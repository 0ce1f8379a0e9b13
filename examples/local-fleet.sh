# Sourced by the examples. Starts a center and a relay in a temporary directory, which becomes the
# working directory, and points the CLI at them. All of it ends with the script.
# shellcheck shell=bash

work=$(mktemp -d)
cd "$work" || exit

finish() {
    local status=$?
    jobs -pr | xargs -r kill 2>/dev/null || true
    wait
    if [ "$status" -ne 0 ]; then tail -n 20 ./*.log >&2; fi
    rm -rf "$work"
}
trap finish EXIT

# Repeats a command until it succeeds, for about half a minute at most.
wait_until() {
    for _ in $(seq 300); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.1
    done
    echo "gave up waiting for: $*" >&2
    return 1
}

# Gives the address that a server prints as NAME=ADDRESS once it listens.
address() {
    wait_until grep "listening.* $1=" "$2"
    sed -n "s/.*listening.* $1=\([^ ]*\).*/\1/p" "$2"
}

deltafan-center --data center --http 127.0.0.1:0 --quic 127.0.0.1:0 >center.out 2>center.log &
DELTAFAN_URL=http://$(address http center.out)
wait_until curl -fsS --noproxy '*' "$DELTAFAN_URL/readyz"
DELTAFAN_TOKEN=$(cat center/admin.token)
export DELTAFAN_URL DELTAFAN_TOKEN

deltafan token create --role relay >relay.token 2>>cli.log
deltafan-relay --data relay --center "$(address quic center.out)" --token-file relay.token \
    --region local --listen 127.0.0.1:0 --drain 100ms >relay.out 2>relay.log &
DELTAFAN_RELAY=http://$(address http relay.out)
export DELTAFAN_RELAY

# has_expired CHANNEL NUMBER TOKEN_FILE: whether the relay has dropped the newest message, NUMBER.
has_expired() {
    local key update
    key=$(printf %016d "$2")
    update=$(curl -fsS --noproxy '*' -H "Authorization: Bearer $(cat "$3")" "$DELTAFAN_RELAY/v1/channels/$1/updates?since=0")
    [[ $update == *"\"last\",\"value\":\"$2\""* && $update != *"\"$key\""* ]]
}
