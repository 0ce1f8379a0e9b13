//! Starts the agent as its shipped unit would. No systemd runs in a test, so the sandbox is built here from the unit's
//! own lines: its mounts, namespaces and capabilities, but not its filters of system calls.

use std::os::unix::net::UnixDatagram;

use super::*;

const NOTIFY_SOCKET: &str = "/run/notify";
const PRELUDE: &str = r#"
read_only() { for place; do test ! -e $place || { mount --rbind $place $place; mount -o remount,bind,ro $place; }; done; }
hide() { for place; do test ! -e $place || mount -t tmpfs none $place; done; }
cd /
"#;

/// Moves the paths of the manual to where a test may write.
pub(super) fn relocated(text: &str) -> String {
    text.replace("/usr/local/bin", "/run/bin")
        .replace("/etc/deltafan", "/run/deltafan")
        .replace("/etc/systemd", "/run/systemd")
}

/// Returns once the agent has said that it is ready.
pub(super) async fn start_instance(instance: &str) -> Process {
    let unit = relocated(&project_text("deploy/systemd/deltafan-agent@.service"));
    let unit = unit.replace("\\\n", "").replace("%i", instance).replace("%H", "web-1");
    let service = unit.split("\n[").find_map(|section| section.strip_prefix("Service]")).unwrap();
    let (mut script, mut limits, mut start) = (PRELUDE.to_owned(), String::new(), "");
    for line in service.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (step, limit) = match line.split_once('=').unwrap() {
            ("Type", "notify") => (format!("export NOTIFY_SOCKET={NOTIFY_SOCKET}"), ""),
            ("EnvironmentFile", file) => (format!(". {file}"), ""),
            ("StateDirectory", name) => (format!("mkdir -p /var/lib/{name}"), ""),
            // The test's own /etc/nginx is a mount, which that of /etc does not cover.
            ("ProtectSystem", "full") => ("read_only /usr /boot /etc /etc/nginx".into(), ""),
            ("ProtectHome", "yes") => ("hide /home /root /run/user".into(), ""),
            ("PrivateTmp", "yes") => ("hide /tmp /var/tmp".into(), ""),
            ("ProtectKernelTunables", "yes") => ("read_only /proc/sys /sys".into(), ""),
            ("ProtectControlGroups", "yes") => ("read_only /sys/fs/cgroup".into(), ""),
            ("ProtectHostname", "yes") => (String::new(), "unshare --uts "),
            ("NoNewPrivileges", "yes") => (String::new(), "setpriv --no-new-privs "),
            ("ProtectClock", "yes") => (String::new(), "setpriv --bounding-set -sys_time,-wake_alarm "),
            ("ProtectKernelLogs", "yes") => (String::new(), "setpriv --bounding-set -syslog "),
            ("ProtectKernelModules", "yes") => (String::new(), "setpriv --bounding-set -sys_module "),
            ("ExecStart", command) => {
                start = command;
                continue;
            }
            ("LockPersonality" | "RestrictRealtime" | "RestrictSUIDSGID" | "SystemCallArchitectures", _)
            | ("Restart" | "RestartSec" | "RestartPreventExitStatus", _) => continue,
            _ => panic!("the test cannot yet build what this line of the unit does: {line}"),
        };
        script += &format!("{step}\n");
        limits += limit;
    }
    script += &format!(r#"! touch /etc/nginx/writable 2>/dev/null || exit 9; eval "exec {limits}{start}""#);

    let systemd = UnixDatagram::bind(NOTIFY_SOCKET).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let mut unshare = command("unshare", &["--mount", "sh", "-ec", &script]);
    unshare.env_clear().env("PATH", "/run/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    let mut agent = Process::spawn("agent", unshare);
    let mut said = [0; 64];
    let length = eventually_some("the agent notifies systemd", async || {
        assert!(agent.is_running());
        systemd.recv(&mut said).ok()
    })
    .await;
    assert_eq!(&said[..length], b"READY=1");
    agent
}
