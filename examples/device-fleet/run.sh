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
    deltafan agent --token-file "$1.token" --edge "$1" \
        --channel pumps --dir "$1/shared" \
        --channel "state.$1" --dir "$1/state" \
        --channel "commands.$1" --dir "$1/commands" --exec "$command" \
        --channel "site.${site_of[$1]}" --dir "$1/site" --exec "$command" --at-most-once 2>>"$1.log" &
    echo $! >"$1/agent.pid"
}

publish() { deltafan "$@" >>cli.log 2>&1; }

# has_count CHANNEL NUMBER COUNT: whether the results have that count, such as "2 ran".
has_count() { deltafan results "$1" "$2" | grep "message $2:.* $3"; }

show_results() {
    wait_until has_count "$@"
    deltafan results "$1" "$2" | sed '/^$/d; s/^/  /'
}

for device in "${!site_of[@]}"; do
    # Each token opens the shared channel, its site's and the device's own two, and no other device's.
    deltafan token create --role edge --edge "$device" --channel pumps --channel "site.${site_of[$device]}" \
        --channel 'state.{edge}' --channel 'commands.{edge}' >"$device.token" 2>>cli.log
    boot "$device"
done

echo "All pumps get the shared firmware setting, and a speed each."
publish put state.pump-1 speed 40 --wait 100
publish put state.pump-2 speed 55 --wait 100
publish put state.pump-3 speed 70 --wait 100
publish put pumps firmware 2.0
for device in "${!site_of[@]}"; do wait_until test -e "$device/shared/firmware"; done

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
wait_until has_expired commands.pump-3 1 pump-3.token
publish send commands.pump-3 report --ttl 7d
boot pump-3
# From its return until it has passed over the first, that one reads as pending.
wait_until has_count commands.pump-3 2 "1 ran"
show_results commands.pump-3 1 "1 expired"
show_results commands.pump-3 2 "1 ran"

echo "The journals:"
for device in pump-1 pump-2 pump-3; do echo "  $device: $(paste -sd, $device/journal | sed 's/,/, /g')"; done
