#!/usr/bin/env bash
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=/dev/null
source "$here/../local-fleet.sh"

declare -A site_of=([pump-1]=oslo [pump-2]=oslo [pump-3]=bergen)

boot() {
    local command="'$here/command.sh' $1"
    mkdir -p "$1"
    echo booted >>"$1/journal"
    deltafan-agent --token-file image.token --edge "$1" --label "site=${site_of[$1]}" \
        --channel pumps --overlay 'state.{edge}' --dir "$1/settings" \
        --channel 'commands.{edge}' --dir "$1/commands" --exec "$command" \
        --channel 'site.{label.site}' --dir "$1/site" --exec "$command" --at-most-once 2>>"$1.log" &
    echo $! >"$1/agent.pid"
}

publish() { deltafan "$@" >>cli.log 2>&1; }

# has_count CHANNEL NUMBER COUNT: whether the results have that count, such as "2 ran".
has_count() { deltafan results "$1" "$2" | grep "message $2:.* $3"; }

show_results() {
    wait_until has_count "$@"
    deltafan results "$1" "$2" | sed '/^$/d; s/^/  /'
}

# One token for the image. Each pump trades it for one that opens only its own channels and its site's.
deltafan token create --role enroll --label 'site=*' --channel pumps --channel 'site.{label.site}' \
    --channel 'state.{edge}' --channel 'commands.{edge}' >image.token 2>>cli.log
for device in "${!site_of[@]}"; do boot "$device"; done

echo "The pumps enrol. All get the shared settings, and two a speed of their own."
publish put pumps firmware 2.0
publish put pumps speed 40
publish put state.pump-2 speed 55
publish put state.pump-3 speed 70
for device in "${!site_of[@]}"; do wait_until deltafan-agent status --dir "$device/settings"; done

echo "The site oslo reboots. Its pumps die in the command, and do not run it again."
# The shell would report each killed agent.
{
    publish send site.oslo reboot
    for device in pump-1 pump-2; do
        wait_until grep rebooting $device/journal
        wait "$(cat $device/agent.pid)" || boot $device
    done
} 2>>shell.log
show_results site.oslo 1 "2 unknown"

echo "Both sites report."
publish send site.oslo report
publish send site.bergen report
show_results site.oslo 2 "2 ran"
show_results site.bergen 1 "1 ran"

echo "pump-3 is switched off. Of two commands, the first expires before it returns."
kill "$(cat pump-3/agent.pid)" && wait "$(cat pump-3/agent.pid)"
publish send commands.pump-3 flush --ttl 1s
deltafan token create --role edge --channel commands.pump-3 >observer.token 2>>cli.log
wait_until has_expired commands.pump-3 1 observer.token
publish send commands.pump-3 report --ttl 7d
boot pump-3
# From its return until it has passed over the first, that one reads as pending.
wait_until has_count commands.pump-3 2 "1 ran"
show_results commands.pump-3 1 "1 expired"
show_results commands.pump-3 2 "1 ran"

echo "The journals:"
for device in pump-1 pump-2 pump-3; do echo "  $device: $(paste -sd, $device/journal | sed 's/,/, /g')"; done
