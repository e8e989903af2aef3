//! How a secret's value gets into requests, and is kept out of responses.

use std::collections::HashMap;
use std::fs;

use serde_json::{Value, json};

use super::support::{add_secret, basic, bearer, script};
use super::world::{A, B, World};
use crate::lifecycle::support::column;

#[apply(case)]
async fn every_form_of_auth_puts_the_value_in_its_place() {
    let world = World::new().await;
    world.name("api.anthropic.com", &[A]);
    world.name("api.openai.com", &[B]);
    let gateway = world.gateway().start().await;
    let per_host = json!({"per_host": [
        {"hosts": ["x.b.test"], "type": "api-key", "header": "X-First"},
        {"hosts": ["*.b.test"], "type": "bearer"},
    ]});
    let custom = json!({"type": "custom", "headers": {"X-A": "key={{ value }}", "X-B": "fixed"}});
    let mut bindings = HashMap::new();
    for (name, host, auth) in [
        ("bearer", "a.test", bearer()),
        ("named", "a.test", json!({"type": "basic", "username": "me"})),
        ("basic", "a.test", json!({"type": "basic"})),
        ("key", "*.a.test", json!({"type": "api-key", "header": "X-Key", "prefix": "Token "})),
        ("custom", "a.test", custom),
        ("each", "*.b.test", per_host),
    ] {
        add_secret(&gateway, name, &format!("real-{name}"), &[host], auth).await;
        bindings.insert(name.to_uppercase(), name);
    }
    let providers = column(&gateway.get("/providers").await.expect(200), "name");
    for name in ["anthropic", "openai"] {
        assert!(providers.contains(&name.into()), "{providers:?}");
        let secret = json!({"name": name, "provider": name, "value": format!("real-{name}")});
        assert_eq!(gateway.post("/secrets", secret).await.expect(201)["provider_shortcut"], name);
        bindings.insert(name.to_uppercase(), name);
    }
    let listed = gateway.get("/secrets").await;
    assert!(column(&listed.json(), "auth_type").contains(&"per_host".into()), "{listed}");
    assert!(!listed.text().contains("real-"), "{listed}");

    let sandbox = gateway.create(json!({"secrets": bindings})).await;
    let (named, kept) = (basic("me", "real-named"), basic("you", "real-basic"));
    let auth = "authorization";
    let cases = [
        (r#"-H "Authorization: Bearer $BEARER" https://a.test"#, auth, "Bearer real-bearer"),
        (r#"-u "you:$NAMED" https://a.test"#, auth, &named),
        (r#"-u "you:$BASIC" https://a.test"#, auth, &kept),
        (r#"-H "X-Key: $KEY" https://x.a.test"#, "x-key", "Token real-key"),
        (r#"-H "X-Other: $CUSTOM" -H "X-A: mine" https://a.test"#, "x-a", "key=real-custom"),
        (r#"-H "Authorization: Bearer $EACH" https://x.b.test"#, "x-first", "real-each"),
        (r#"-H "X-First: $EACH" https://y.b.test"#, auth, "Bearer real-each"),
        (r#"-H "x-api-key: $ANTHROPIC" https://api.anthropic.com"#, "x-api-key", "real-anthropic"),
        (
            r#"-H "Authorization: Bearer $OPENAI" https://api.openai.com"#,
            auth,
            "Bearer real-openai",
        ),
        (r#"-H "Authorization: Bearer my-own" https://a.test"#, auth, "Bearer my-own"),
        ("https://a.test", auth, ""),
    ];
    let requests = cases.map(|(arguments, ..)| format!("-sS -o /dev/null {arguments}"));
    sandbox.sh(&format!("curl {}", requests.join(" --next "))).await;
    let (seen, stand_ins) = (world.requests(), sandbox.sh("echo $CUSTOM $EACH $BEARER").await);
    assert_eq!(seen.len(), cases.len(), "{seen:?}");
    for (seen, (arguments, header, value)) in seen.iter().zip(cases) {
        assert_eq!(seen.header(header), value, "curl {arguments}: {seen:?}");
        let all = format!("{seen:?}");
        assert!(!stand_ins.split(' ').any(|stand_in| all.contains(stand_in)), "{all}");
        assert!(all.matches("real-").count() <= 1, "{all}");
    }
    assert_eq!(seen[4].header("x-b"), "fixed");

    let elsewhere = r#"[[ $(get -H "X: $BEARER" -d "$BEARER" "https://a.test/body?$BEARER") == \
        "$BEARER" ]]"#;
    sandbox.check(&[(elsewhere, "")]).await;
    let stand_in = stand_ins.rsplit(' ').next().unwrap();
    assert_eq!(world.requests()[0].target, format!("/body?{stand_in}"));

    let good = json!({"name": "new", "value": "real-new", "hosts": ["a.test"], "auth": bearer()});
    for (field, value) in [
        ("value", json!("")),
        ("value", json!("real-new\r\nX-Injected: 1")),
        ("value", json!("real-new".repeat(1025))),
        ("hosts", json!([])),
        ("hosts", json!(["a..test"])),
        ("provider", json!("nobody")),
        ("auth", json!({"type": "api-key"})),
        ("auth", json!({"type": "api-key", "header": "no spaces"})),
        ("auth", json!({"type": "telepathy"})),
    ] {
        let mut secret = good.clone();
        secret[field] = value;
        let said = gateway.post("/secrets", secret).await.error(400, "bad_request");
        assert!(!said.contains("real-new"), "{said}");
    }
    gateway.post("/secrets", good.clone()).await.expect(201);
    gateway.post("/secrets", good).await.error(409, "conflict");
    let twice = json!({"secrets": {"X": "new"}, "env_vars": {"X": "1"}});
    gateway.post("/sandboxes", twice).await.error(400, "bad_request");
}

#[apply(case)]
async fn responses_stream_and_an_echoed_value_is_masked() {
    let world = World::new().await;
    let gateway = world.gateway().start().await;
    let value = r#"real"value/7f+3a="#;
    add_secret(&gateway, "key", value, &["a.test"], bearer()).await;
    add_secret(&gateway, "login", value, &["b.test"], json!({"type": "basic"})).await;
    let sandbox = gateway.create(json!({"secrets": {"KEY": "key", "LOGIN": "login"}})).await;
    let stars = |text: &str| "*".repeat(text.len());
    let masked = format!("Bearer {}", stars(value));

    let forms = [value, r#"real\"value/7f+3a="#, "real%22value%2F7f%2B3a%3D"];
    fs::write(world.files.join("forms"), forms.join(" ")).unwrap();
    fs::write(world.files.join("nearly"), r#"real"val"#).unwrap();
    fs::write(world.files.join("many"), value.repeat(20_000)).unwrap();
    let with_key = |arguments: &str| format!(r#"-H "Authorization: Bearer $KEY" {arguments}"#);
    let get = |arguments: &str| format!("get {}", with_key(arguments));
    let reflected = get("--compressed -w '|%header{x-reflected}' https://a.test/reflect");
    // Only `me:` and the padding are left.
    let login = format!("Basic bWU6{}=", "*".repeat(23));
    sandbox
        .check(&[
            (&reflected, &format!("{masked}|{masked}")),
            (&get("https://a.test/files/forms"), &forms.map(stars).join(" ")),
            // A server may show it later, to a request that did not carry it.
            ("get https://a.test/files/forms", &forms.map(stars).join(" ")),
            (&get("https://a.test/files/nearly"), r#"real"val"#),
            (&get("-o many https://a.test/files/many; wc -c <many; tr -d '*' <many"), "340000"),
            (r#"get -u "me:$LOGIN" https://b.test/reflect"#, &login),
            (&format!("status {}", with_key("https://a.test/compressed")), "502"),
        ])
        .await;
    let seen = world.requests();
    assert_eq!(seen[0].header("authorization"), format!("Bearer {value}"));
    assert!(["", "identity"].contains(&&*seen[0].header("accept-encoding")), "{seen:?}");

    let mut events = sandbox
        .stream(script(&get("-N https://a.test/halves >all & \
        until [[ $(<all) == *first* ]]; do sleep 0.1; done; echo begun; wait; cat all")))
        .await;
    events.wait_for("begun\n").await;
    world.release();
    assert_eq!(events.finish().await.success(), format!("data: first\n\ndata: {masked}"));

    let code = include_str!("../programs/secret_client.py");
    let python = sandbox.exec(json!({"language": "python", "code": code})).await;
    assert_eq!(python.success(), format!("{masked}\nhello {masked}"));
}

#[apply(case)]
async fn waiting_interpreters_use_a_secret_and_trust_the_operators_authority() {
    let world = World::new().await;
    let gateway = world.gateway().config("templates.test = { min = 1, max = 1 }").start().await;
    add_secret(&gateway, "key", "real-value", &["a.test"], bearer()).await;
    let python = "import os, urllib.request as web\n\
        headers = {'Authorization': 'Bearer ' + os.environ['KEY']}\n\
        for url in 'https://a.test', 'https://b.test':\n    \
            print(web.urlopen(web.Request(url, headers=headers)).read().decode(), end='')";
    let node = "const headers = { authorization: `Bearer ${process.env.KEY}` };
        const get = (url, then) => require('https').get(url, { headers }, (reply) =>
          reply.on('end', then).pipe(process.stdout));
        get('https://a.test', () => get('https://b.test', () => {}));";
    for (language, code) in [("python", python), ("javascript", node)] {
        gateway.pool_settles_at(1).await;
        let network: Value = json!({"allow_out": ["a.test", "b.test"]});
        let secrets = json!({"KEY": "key"});
        let exec =
            json!({"language": language, "code": code, "network": network, "secrets": secrets});
        assert_eq!(gateway.run(exec).await.success(), format!("{A}\n{B}"), "in {language}");
        let seen = world.requests();
        let real: Vec<_> =
            seen.iter().map(|s| s.header("authorization") == "Bearer real-value").collect();
        assert_eq!(real, [true, false], "in {language}: {seen:?}");
    }
}
