use crate::fleet::{Fleet, tool};

#[tokio::test]
async fn schemathesis_finds_no_answer_that_breaks_the_description() {
    let fleet = Fleet::start(0).await;
    fleet.put("waf", "main.conf", "one").await;
    fleet.put("waf", "main.conf", "two").await;
    fleet.file("schemathesis.toml", include_str!("schemathesis.toml"));
    let url = format!("{}/openapi.json", fleet.center.url());
    let header = format!("Authorization: Bearer {}", fleet.admin_token);

    let mut schemathesis = tool("schemathesis", &["run", &url, "--header", &header, "--no-color"]);
    let spare = fleet.cli(&["token", "create", "--role", "viewer", "--json"]).await.json();
    schemathesis.env("SPARE_TOKEN_ID", spare["id"].as_str().unwrap());
    let output = schemathesis.current_dir(fleet.dir()).output().expect("scripts/test installs schemathesis");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    fleet.api().get("/v1/whoami").await.expect(200);
}
