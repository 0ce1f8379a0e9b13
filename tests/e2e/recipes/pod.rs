//! The pod of the Kubernetes recipe: its containers' commands, as the image's user, on a volume that is a mount point.

use serde_json::Value;

use super::*;
use crate::deployment::documents_of;

const IMAGE_USER: [&str; 5] = ["--reuid=10001", "--regid=10001", "--clear-groups", "--no-new-privs", "--"];

fn container(pod: &Value, place: usize) -> Command {
    let container = &pod["spec"]["initContainers"][place];
    let words = ["command", "args"].into_iter().flat_map(|list| container[list].as_array().unwrap());
    let mut command = command("setpriv", &IMAGE_USER);
    command.args(words.map(|word| word.as_str().unwrap().replace("0.0.0.0:7420", "127.0.0.1:0")));
    command.env_clear().env("PATH", "/run/bin:/usr/bin:/bin").current_dir("/");
    for variable in container["env"].as_array().unwrap() {
        let field = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str();
        let value = field.map_or(&variable["value"], |path| path.split('.').fold(pod, |it, name| &it[name]));
        command.env(variable["name"].as_str().unwrap(), value.as_str().unwrap());
    }
    command
}

#[tokio::test]
async fn pod_starts_with_working_flags_though_the_newest_are_bad_and_then_follows() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        let [token, manifest] = blocks(&fleet, "Kubernetes pods");
        let pod = documents_of(&manifest).await.remove(0);
        fleet.put("flags", "checkout", "on").await;
        let _older =
            fleet.agent(&[0], "older", "flags", &["--check", r#"grep -x on "$DELTAFAN_DIR/checkout""#]);
        fleet.status_becomes("flags", json!({"acked": 1})).await;
        fleet.put("flags", "checkout", "of").await;
        fleet.status_becomes("flags", json!({"version": 2, "failed": 1})).await;

        mount_a_new_machine(&fleet).await;
        let mount_path = |place: usize| {
            pod["spec"]["initContainers"][0]["volumeMounts"][place]["mountPath"].as_str().unwrap()
        };
        let (volume, secret, group) =
            (mount_path(0), mount_path(1), &pod["spec"]["securityContext"]["fsGroup"]);
        let kubelet = format!(
            "umask 022; mkdir -p {volume} {secret}; mount -t tmpfs -o mode=2777,gid={group} none {volume}
            kubectl() {{ install -m 644 \"${{5#--from-file=}}\" {secret}; }}"
        );
        run(&fleet, &format!("{kubelet}\n{token}")).await;
        let service = format!("setpriv --reuid=1000 --regid=1000 --groups={group} cat {volume}/checkout");

        Run::of(container(&pod, 0)).await.ok().says("rejected version 2 of flags, and applied version 1");
        let mut sidecar = Process::spawn("sidecar", container(&pod, 1));
        let http =
            Http::new(&format!("http://{}", sidecar.logs("listening").await.rsplit_once('=').unwrap().1));
        for probe in ["startupProbe", "livenessProbe"] {
            let get = &pod["spec"]["initContainers"][1][probe]["httpGet"];
            assert_eq!(get["port"], 7420);
            eventually(probe, async || http.get(get["path"].as_str().unwrap()).await.status == 200).await;
        }
        assert_eq!(run(&fleet, &service).await.stdout, "on");

        fleet.put("flags", "checkout", "off").await;
        fleet.status_becomes("flags", json!({"version": 3, "acked": 1})).await;
        assert_eq!(run(&fleet, &service).await.stdout, "off");
        fleet.api().get_until("/v1/edges/shop", json!({"presence": "ephemeral"})).await;
    })
    .await;
}
