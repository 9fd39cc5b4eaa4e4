//! The setting that asks for a copy.

errand_core::define_keys! { KEYS:
    WORKSPACE = "terminal.workspace", Choice(&["direct", "copy"]), "direct",
        "With `copy`, commands work in a private copy of the project, which `terminal.sandbox` names. It lasts until you apply or discard it.";
}
