//! The nginx recipe, with Debian's `nginx.conf`, under the agent's unit.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process_group};

use super::*;

/// Ends nginx's workers with it.
struct Group(Process);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_raw(self.0.pid().cast_signed()).unwrap(), Signal::KILL);
    }
}

/// Follows the recipe on a machine whose nginx has no site yet. Its ports are at `host`.
async fn install(fleet: &Fleet, host: &str) {
    let [recipe] = blocks(fleet, "nginx");
    mount_a_new_machine(fleet).await;
    for file in ["nginx/deltafan-nginx", "nginx/deltafan-site.conf", "systemd/nginx-after-agent.conf"] {
        fleet.file(file, project_text(&format!("deploy/{file}")).replace("127.0.0.1", host));
    }
    let machine = "cp /etc/nginx/nginx.conf /etc/nginx/mime.types /etc/nginx/fastcgi_params .
        for place in /etc/nginx /var/log; do mount -t tmpfs -o mode=755 none $place; done
        mkdir /etc/nginx/conf.d /var/log/nginx /var/lib/nginx /etc/deltafan
        cp nginx.conf mime.types fastcgi_params /etc/nginx; cp edge.token /etc/deltafan
        sed -i 's/^worker_processes auto/worker_processes 2/' /etc/nginx/nginx.conf
        systemctl() { :; }";
    run(fleet, &unit::relocated(&format!("{machine}\n{recipe}"))).await;
}

#[tokio::test]
async fn nginx_recipe_acks_only_what_nginx_serves_under_the_shipped_unit() {
    as_root_of_own_mounts(async {
        let fleet = Fleet::start(1).await;
        // An address of its own, at which no other test can take a port.
        let host = format!("127.13.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
        install(&fleet, &host).await;
        let site = |port: u16, text: &str| {
            format!("server {{ listen {host}:{port}; include fastcgi_params; return 200 {text}; }}")
        };
        let http = Http::new(&format!("http://{host}:8088"));
        let serves = async |text: &str| {
            let is_served = async || http.try_get("/").await.is_some_and(|reply| reply.text() == text);
            eventually(&format!("nginx serves {text}"), is_served).await;
        };
        let rejects = async |configuration: &str, cause: &str| {
            let version = fleet.put("site", "site.conf", configuration).await;
            let status = fleet.status_becomes("site", json!({"version": version, "failed": 1})).await;
            assert!(status["reasons"][0]["reason"].as_str().unwrap().contains(cause), "{status}");
            // The reload of the earlier files may close the connection.
            assert_eq!(
                eventually_some("nginx answers", async || http.try_get("/").await).await.text(),
                "one"
            );
            assert_eq!(read_tree("/var/lib/deltafan-agent/site")["site.conf"], site(8088, "one").as_bytes());
        };

        // As at boot, the agent comes first.
        fleet.put("site", "site.conf", &site(8088, "one")).await;
        let _agent = unit::start_instance("site").await;
        let mut nginx = shell(&fleet, "exec nginx -g 'daemon off;'");
        nginx.process_group(0);
        let _nginx = Group(Process::spawn("nginx", nginx));
        fleet.status_becomes("site", json!({"version": 1, "acked": 1})).await;
        serves("one").await;

        rejects("retrun 200;", "unknown directive \"retrun\"").await;
        let taken = TcpListener::bind((host.as_str(), 0)).unwrap();
        let both = site(8088, "two") + &site(taken.local_addr().unwrap().port(), "more");
        rejects(&both, "nginx has not loaded this version").await;

        drop(taken);
        fleet.cli(&["retry", "site"]).await.ok();
        fleet.status_becomes("site", json!({"version": 3, "acked": 1})).await;
        serves("two").await;
    })
    .await;
}
