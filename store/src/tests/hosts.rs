use super::server::Server;
use super::{Sandbox, Shared, refusal, thing};
use crate::sql::sql;
use crate::{Key, NewHost, Order, Refusal, Search};

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn only_a_silent_owner_is_taken_from_and_it_can_write_no_more() {
    let server = Server::start();
    let (a, b) = (server.host("a").await, server.host("b").await);
    let first: Sandbox = thing("id", "tenant", "a's");
    a.store.insert(std::slice::from_ref(&first), None).await.unwrap();
    let seen = b.store.locate::<Sandbox>(Key::Name("team", "tenant")).await.unwrap().unwrap();

    let (old_beat, _) = a.renew().await;
    let (beat, losses) = a.renew().await;
    assert_eq!(b.store.take(&seen, Some(old_beat)).await.unwrap(), None);
    let taken = b.store.take(&seen, Some(beat)).await.unwrap().unwrap();
    assert_eq!(a.store.take(&seen, None).await.unwrap(), None);
    assert!(a.renew().await.1 > losses);
    assert_eq!(a.store.fences::<Sandbox>().await.unwrap(), []);

    // Not even once it owns the record again.
    b.store.release(&Sandbox { text: "b's".into(), ..taken }).await.unwrap();
    let seen = a.store.locate::<Sandbox>(Key::Id("id")).await.unwrap().unwrap();
    a.store.take(&seen, None).await.unwrap().unwrap();
    assert_eq!(refusal(a.store.save(&first).await), Refusal::Fenced);
    assert_eq!(refusal(a.store.release(&first).await), Refusal::Fenced);
    assert_eq!(refusal(a.store.remove(&first).await), Refusal::Fenced);
    assert_eq!(a.store.get::<Sandbox>("id").await.unwrap().unwrap().text, "b's");

    // A copy of its data folder cannot join beside it.
    let copy =
        NewHost { place: "elsewhere".into(), report: String::new(), name: "a".into(), ..a.row };
    assert!(!a.store.join(&copy).await.unwrap());
}

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn quotas_searches_and_changes_span_hosts() {
    let server = Server::start();
    let (a, b) = (server.host("a").await, server.host("a").await);
    let make =
        |n: u32| -> [Sandbox; 1] { [thing(&n.to_string(), &n.to_string(), &"\0".repeat(9000))] };
    let mut made = 0;
    for n in [0, 2, 4] {
        let pair = (make(n), make(n + 1));
        let (x, y) =
            tokio::join!(a.store.insert(&pair.0, Some(3)), b.store.insert(&pair.1, Some(3)));
        for outcome in [x, y] {
            match outcome {
                Ok(()) => made += 1,
                refused => assert_eq!(refusal(refused), Refusal::Quota),
            }
        }
    }
    assert_eq!(made, 3);
    let tags = vec!["\0".repeat(9000)];
    let search = Search { tags, order: Order::NameAfter("0"), limit: Some(1), ..Search::default() };
    assert_eq!(b.store.search::<Sandbox>(search).await.unwrap()[0].document.id, "1");

    let before = b.store.tick().await.unwrap();
    a.store.put::<Shared>(&thing("gone", "x", "")).await.unwrap();
    a.store.put::<Shared>(&thing("kept", "y", "")).await.unwrap();
    a.store.delete::<Shared>("gone").await.unwrap();
    let changes = b.store.changes_after(before).await.unwrap();
    let changed: Vec<_> = changes.iter().map(|change| (&*change.kind, &*change.id)).collect();
    assert_eq!(changed, [("secrets", "kept"), ("secrets", "gone")]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL, which `make test` gives it"]
async fn no_sandbox_is_left_without_its_team() {
    let server = Server::start();
    let (a, b) = (server.host("a").await, server.host("b").await);
    let (made, delete): ([Sandbox; 1], _) = ([thing("id", "x", "")], [sql!("DELETE FROM teams")]);
    a.store.insert(&made, None).await.unwrap();
    assert_eq!(refusal(b.store.run(&delete).await), Refusal::Teamless);
    a.store.remove(&made[0]).await.unwrap();
    b.store.run(&delete).await.unwrap();
    assert_eq!(refusal(a.store.insert(&made, None).await), Refusal::Teamless);
}
