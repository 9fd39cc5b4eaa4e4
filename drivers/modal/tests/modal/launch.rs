//! What an owner is told when the bridge cannot start or sign in.

use std::fs;
use std::os::unix::fs::symlink;

use errand_fixtures::{Account, Suite, shell};
use errand_modal::DRIVER;
use serde_json::json;

use crate::client;

pub fn add(suite: &mut Suite) {
    crate::add!(suite, launch:
        a_python_that_cannot_run_is_named,
        a_missing_or_unfit_sdk_is_named_with_its_remedy,
        a_missing_or_wrong_token_is_named_but_not_shown,
        the_users_profile_serves_in_place_of_variables,
    );
}

async fn a_python_that_cannot_run_is_named(account: &Account) {
    for (python, cause) in [("/no/python", "cannot run"), ("false", "exit status: 1")] {
        let client = account.client(DRIVER, json!({"terminal.modal_python": python}));
        let refusal = client.refusal().await;
        assert!(refusal.contains(cause) && refusal.contains("terminal.modal_python"), "{refusal}");
    }
}

async fn a_missing_or_unfit_sdk_is_named_with_its_remedy(account: &Account) {
    // An empty virtual environment takes the place of the one that has the SDK.
    let (sdks, empty) = (account.home().join("sdks"), account.home().join("empty"));
    let mut venv = tokio::process::Command::new(account.python());
    let made = venv.args(["-m", "venv", "--without-pip"]).arg(&empty).status().await;
    assert!(made.expect("Python runs").success());
    fs::remove_file(&sdks).and_then(|()| symlink(&empty, &sdks)).expect("the link is replaced");

    let refusal = client(account).refusal().await;
    assert!(refusal.contains("cannot import Modal's SDK"), "{refusal}");
    assert!(refusal.contains("-m pip install 'modal>=1.7.1,<2'"), "{refusal}");

    let lib = fs::read_dir(empty.join("lib")).expect("a directory").flatten().next();
    let module = lib.expect("one Python").path().join("site-packages/modal.py");
    for version in ["1.7.0", "0.77.12", "2.0.0.dev1"] {
        fs::write(&module, format!("__version__ = {version:?}")).expect("it is written");
        let refusal = client(account).refusal().await;
        assert!(refusal.contains(&format!("SDK {version}, which errand cannot use")), "{refusal}");
    }
}

async fn a_missing_or_wrong_token_is_named_but_not_shown(account: &Account) {
    // The stand-in quotes a wrong secret back.
    for (id, secret) in [("", ""), ("ak-test", "as-wrong")] {
        let token = json!({"$MODAL_TOKEN_ID": id, "$MODAL_TOKEN_SECRET": secret});
        let refusal = account.client(DRIVER, token).refusal().await;
        assert!(refusal.contains("check MODAL_TOKEN_ID"), "{refusal}");
        assert!(!refusal.contains("as-wrong"), "{refusal}");
    }
}

async fn the_users_profile_serves_in_place_of_variables(account: &Account) {
    let sign_in = |secret: &str| {
        let profile = format!("[default]\ntoken_id = 'ak-test'\ntoken_secret = '{secret}'\n");
        fs::write(account.home().join("modal.toml"), profile).expect("it is written");
    };
    let client = account.client(DRIVER, json!({"$MODAL_TOKEN_ID": "", "$MODAL_TOKEN_SECRET": ""}));
    sign_in("as-wrong");
    let refusal = client.refusal().await;
    assert!(refusal.contains("[secret] is no token"), "{refusal}");
    sign_in(account.secret());
    let backend = client.open().await;
    assert_eq!(shell(&backend, "echo in").await, "in\n");
    backend.close().await.expect("it closes");
}
