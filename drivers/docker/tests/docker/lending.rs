//! The copy of a lent Python: made once, mended, listed and removed.

use errand_core::{Removal, SandboxInfo};
use errand_fixtures::{BUSYBOX_IMAGE, Suite, cache_dir, eventually};

use crate::lifecycle::import;
use crate::sandbox::{Sandbox, assert_says, docker, no_engine, sh};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "lending": one_copy_serves_all_and_goes_when_unused);
}

pub async fn copies(sandbox: &Sandbox, image: &str) -> Vec<SandboxInfo> {
    let mut all = sandbox.provider().list().await.expect("a list");
    all.retain(|info| info.state == "lent" && info.image == image);
    all
}

async fn one_copy_serves_all_and_goes_when_unused() {
    let lender = import(&cache_dir().join("debian.tar"), "lender", &["ENV PATH=/usr/bin"]).await;
    let sandbox = Sandbox::new("borrower").with("docker_image", BUSYBOX_IMAGE);
    let sandbox = sandbox.with("guest_python_image", &*lender).with("container_persistent", false);
    let (first, others) = tokio::join!(
        sandbox.open(),
        futures::future::join_all((0..3).map(|_| sandbox.open_elsewhere()))
    );
    assert!(first.capabilities().resident);
    let [copy] = copies(&sandbox, &lender).await.try_into().expect("one copy");
    let stamp = "stat -c %z /.errand/python/libexec/python";
    for (_, container) in &others {
        assert_eq!(docker(&["exec", container, "sh", "-c", stamp]).await, sh(&first, stamp).await);
    }
    let refused = sandbox.provider().destroy(&copy, Removal::KeepData).await;
    assert_says(&refused.expect_err("it is in use").to_string(), &["remove that first"]);
    assert!(copy.in_use && !copy.has_data);
    drop(others);
    first.close().await.expect("it closes");

    // As if the copier had been killed.
    let mount = format!("--volume={}:/copy", copy.id);
    let damage = ["rm", "-r", "/copy/bin", "/copy/lib/system"];
    docker(&[&["run", "--rm", "--network=none", &mount, BUSYBOX_IMAGE], &damage[..]].concat())
        .await;
    docker(&["volume", "rm", &format!("{}-whole", copy.id)]).await;
    let mended = sandbox.open().await;
    assert!(mended.capabilities().resident);
    mended.close().await.expect("it closes");

    eventually("the containers go", async || sandbox.containers().await.is_empty()).await;
    assert!(!copies(&sandbox, &lender).await[0].in_use);
    sandbox.provider().destroy(&copy, Removal::KeepData).await.expect("it goes");
    assert!(copies(&sandbox, &lender).await.is_empty());
}
