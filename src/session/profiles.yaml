# What `errand wrap` knows of each agent. docs/wrap.md describes the fields.
# Files of logins are never among the settings: a token that the sandbox refreshed would end the user's own login.

claude:
  installed: [.local/share/claude, .claude/local]
  moved_by: {CLAUDE_CONFIG_DIR: .claude}
  settings:
    - .claude/settings.json
    - .claude/keybindings.json
    - .claude/CLAUDE.md
    - .claude/agents
    - .claude/commands
    - .claude/hooks
    - .claude/output-styles
    - .claude/rules
    - .claude/skills
  keys:
    ANTHROPIC_API_KEY: &anthropic {hosts: [api.anthropic.com], address: [ANTHROPIC_BASE_URL]}
    ANTHROPIC_AUTH_TOKEN: *anthropic
    CLAUDE_CODE_OAUTH_TOKEN: *anthropic
  variables_in: [.claude/settings.json, env]
  hosts: [api.anthropic.com, claude.ai, claude.com, platform.claude.com]
  env: {CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1", DISABLE_AUTOUPDATER: "1", IS_SANDBOX: "1"}
  # Without this, its first start insists on reaching Anthropic, whatever address it has been given.
  files:
    .claude.json: &onboarded '{"hasCompletedOnboarding": true}'
    .claude/.claude.json: *onboarded

codex:
  installed: [.codex/packages]
  moved_by: {CODEX_HOME: .codex}
  settings:
    [.codex/config.toml, .codex/AGENTS.md, .codex/agents, .codex/prompts, .codex/rules, .codex/skills, .agents/skills]
  keys:
    OPENAI_API_KEY: &openai {hosts: [api.openai.com], address: [OPENAI_BASE_URL, OPENAI_API_BASE]}
    CODEX_API_KEY: *openai
  providers_in: [.codex/config.toml, model_providers]
  hosts: [api.openai.com, auth.openai.com, chatgpt.com]
  # Its own sandbox cannot start inside another.
  arguments:
    - --config=sandbox_mode="danger-full-access"
    - --config=check_for_update_on_startup=false
    - --config=openai_base_url="${OPENAI_BASE_URL}"

gemini:
  settings:
    [.gemini/settings.json, .gemini/GEMINI.md, .gemini/agents, .gemini/commands, .gemini/policies, .gemini/skills]
  keys:
    GEMINI_API_KEY: &gemini {hosts: [generativelanguage.googleapis.com], address: [GOOGLE_GEMINI_BASE_URL]}
    GOOGLE_API_KEY: {hosts: [aiplatform.googleapis.com], address: [GOOGLE_VERTEX_BASE_URL]}
  hosts: [generativelanguage.googleapis.com, cloudcode-pa.googleapis.com, oauth2.googleapis.com]
  env: {NO_BROWSER: "true", GEMINI_SANDBOX: "false"}

opencode:
  installed: [.opencode/bin]
  moved_by: {XDG_CONFIG_HOME: .config}
  settings:
    - .config/opencode/opencode.json
    - .config/opencode/opencode.jsonc
    - .config/opencode/tui.json
    - .config/opencode/AGENTS.md
    - .config/opencode/agents
    - .config/opencode/commands
    - .config/opencode/skills
  keys:
    ANTHROPIC_API_KEY: *anthropic
    OPENAI_API_KEY: *openai
    GEMINI_API_KEY: *gemini
    OPENROUTER_API_KEY: &openrouter {hosts: [openrouter.ai]}
    OPENCODE_API_KEY: {hosts: [opencode.ai]}
  hosts: [opencode.ai, models.dev]
  env: {OPENCODE_DISABLE_AUTOUPDATE: "true", OPENCODE_DISABLE_LSP_DOWNLOAD: "true"}

aider:
  settings: [.aider.conf.yml, .aider.model.settings.yml, .aider.model.metadata.json]
  keys:
    ANTHROPIC_API_KEY: {hosts: [api.anthropic.com], address: [ANTHROPIC_API_BASE]}
    OPENAI_API_KEY: *openai
    GEMINI_API_KEY: {hosts: [generativelanguage.googleapis.com]}
    OPENROUTER_API_KEY: *openrouter
    DEEPSEEK_API_KEY: {hosts: [api.deepseek.com]}
  # Its history would otherwise be in the project, and count as work.
  env:
    AIDER_CHECK_UPDATE: "false"
    AIDER_ANALYTICS: "false"
    AIDER_GITIGNORE: "false"
    AIDER_SHOW_RELEASE_NOTES: "false"
    AIDER_CHAT_HISTORY_FILE: ~/.aider.chat.history.md
    AIDER_INPUT_HISTORY_FILE: ~/.aider.input.history

hermes:
  installed: [.hermes/hermes-agent, .hermes/node, .hermes/bin]
  moved_by: {HERMES_HOME: .hermes}
  settings: [.hermes/config.yaml, .hermes/SOUL.md, .hermes/skills]
  keys:
    ANTHROPIC_API_KEY: *anthropic
    OPENAI_API_KEY: *openai
    GEMINI_API_KEY: {hosts: [generativelanguage.googleapis.com], address: [GEMINI_BASE_URL]}
    OPENROUTER_API_KEY: {hosts: [openrouter.ai], address: [OPENROUTER_BASE_URL]}
  hosts: [portal.nousresearch.com, inference-api.nousresearch.com]
  env: {HERMES_DISABLE_LAZY_INSTALLS: "1", TERMINAL_ENV: local}
