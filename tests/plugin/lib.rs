//! errand inside a shared library, for a test to load into another program.

use errand::{Config, Session};

/// Prints the result of `web_extract` on the page that the variable `URL` names.
#[expect(unsafe_code, reason = "the test finds it by name")]
#[unsafe(no_mangle)]
pub extern "C" fn extract() {
    let session = Session::new(Config::default().set("security.allow_private_urls", true));
    let arguments = serde_json::json!({"urls": [std::env::var("URL").expect("a URL")]});
    let session = session.expect("a session");
    let call = session.call("web_extract", arguments);
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    println!("{}", runtime.block_on(call.into_future()));
}
