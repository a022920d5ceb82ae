//! Who may connect through shared memory.

use spinlane::ErrorKind;
use spinlane::rpc::ServerConfig;
use spinlane_tests::*;

use crate::fixtures::*;

/// A user of the host, and whether its process is in a user namespace where it is the overflow user.
type Account = (u32, bool);

fn run_as((user_id, is_in_namespace): Account) {
    if is_in_namespace { become_nobody_in_a_namespace(user_id) } else { become_user(user_id) }
}

/// Returns the kind and the text of the client's error. `allows` says whether the server, and the
/// client, list the overflow user.
fn connect(server: Account, client: Account, allows: (bool, bool)) -> Option<(ErrorKind, String)> {
    let url = format!("o1shm://{}", unique_name());
    let mut server = Child::spawn((server, url.clone(), allows.0), |parent, (account, url, allows)| {
        run_as(account);
        let config = ServerConfig::new(url, SERVICE);
        let _service = Service::start(&if allows { config.allow_user(OVERFLOW_USER) } else { config });
        parent.tell(());
        parent.hear::<()>();
    });
    server.hear::<()>();
    let mut client = Child::spawn((client, url, allows.1), |parent, (account, url, allows)| {
        run_as(account);
        let config = if allows { client_config(&url).allow_user(OVERFLOW_USER) } else { client_config(&url) };
        let mut caller = Caller::open(Node::open(Driver::Caller), &config);
        let error = caller.reconnect().map(|()| caller.assert_works()).err();
        parent.tell(error.map_or((0, String::new()), |error| (error.kind().code() as u32, error.to_string())));
    });
    let (code, text) = client.hear::<(u32, String)>();
    ErrorKind::from_code(code as i32).map(|kind| (kind, text))
}

#[test]
#[ignore = "needs root"]
fn two_unmapped_users_are_not_taken_for_one() {
    let (first, second) = ((61_001, true), (61_002, true));
    for (allows, expected) in [((true, false), ErrorKind::PermissionDenied), ((false, true), ErrorKind::Rejected)] {
        let (kind, text) = connect(first, second, allows).expect("a refusal");
        assert!(kind == expected && text.contains("any unmapped user"), "{kind:?}: {text}");
    }
    assert_eq!(connect(first, second, (true, true)), None);
}

#[test]
#[ignore = "needs root"]
fn one_user_who_is_called_nobody_needs_no_consent() {
    for account in [(OVERFLOW_USER, false), (61_001, true)] {
        assert_eq!(connect(account, account, (false, false)), None);
    }
}
