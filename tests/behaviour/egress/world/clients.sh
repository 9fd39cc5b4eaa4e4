#!/usr/bin/env bash
# Usage: clients.sh WORLD CLIENT...
# Runs real clients against the servers of world.py, and prints all that they say, and their exit
# codes. Each goes to a host that is only allowed, and to a secret's host. None is told of a proxy.
# shellcheck disable=SC2317
world=$1
shift

java() {
    command java -XX:TieredStopAtLevel=1 -XX:-UsePerfData -cp "$world" Fetch "$url/" "$url:8443/"
}

maven() {
    local parcel='<groupId>test</groupId><artifactId>parcel</artifactId><version>1</version>'
    echo "<project><modelVersion>4.0.0</modelVersion><parent>$parcel</parent>
        <artifactId>own</artifactId></project>" >pom.xml
    echo "<settings><localRepository>$PWD/m2</localRepository>
        <mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>$url/maven</url></mirror></mirrors>
        <servers><server><id>m</id><username>me</username><password>$key</password></server></servers>
        </settings>" >settings.xml
    MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B -q -s settings.xml validate && ls m2/test/parcel/1/*.pom
}

node() {
    command node -e 'const headers = {authorization: process.argv[2]};
        fetch(process.argv[1], {headers}).then(reply => reply.text()).then(console.log)' "$url/" "Bearer $key"
}

npm() {
    command npm view --no-update-notifier --registry "$url/npm/" "--//$host/npm/:_authToken=$key" parcel version
}

# Streams that nobody reads, and many that are open, must hold up no other.
streams() {
    command node -e 'const line = http2.connect(process.argv[1]);
        for (let n = 0; n < 250; n++) line.request({":path": n < 8 ? "/large" : "/never"}).pause();
        setTimeout(() => line.request().on("response", head => {
            console.log(head[":status"]);
            process.exit();
        }), 500);
        setTimeout(() => process.exit(1), 60000)' "$url:8443"
}

yarn() {
    echo '{}' >package.json && touch yarn.lock
    YARN_ENABLE_TELEMETRY=0 YARN_NPM_REGISTRY_SERVER=$url/npm YARN_NPM_AUTH_TOKEN=$key \
        YARN_NPM_ALWAYS_AUTH=1 command yarn npm info parcel --fields version --json
}

aiohttp() {
    python3 -c 'import aiohttp, asyncio, sys
async def main():
    async with aiohttp.request("GET", sys.argv[1], headers={"Authorization": sys.argv[2]}) as reply:
        print(await reply.text())
asyncio.run(main())' "$url/" "Bearer $key"
}

urllib3() {
    python3 -c 'import sys, urllib3
print(urllib3.request("GET", sys.argv[1], headers={"Authorization": sys.argv[2]}).data)' "$url/" "Bearer $key"
}

pip() {
    python3 -m pip download -q --disable-pip-version-check -i "https://me:$key@$host/simple/" parcel && ls
}

# Each message ends as the token starts, and must arrive before the next is sent.
grpcio() {
    python3 -c 'import grpc, queue, sys
channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())
token, said = [("authorization", sys.argv[2])], queue.Queue()
try:
    reply, call = channel.unary_unary("/Echo/Say").with_call(b"hello", metadata=token, timeout=60)
    print(reply, call.trailing_metadata())
    replies = channel.stream_stream("/Echo/Talk")(iter(said.get, None), metadata=token, timeout=60)
    for message in b"one g", b"two ghp_":
        said.put(message)
        print(next(replies))
    said.put(None)
    print(list(replies))
except grpc.RpcError as error:
    print(error.code(), error.details())' "$host:50051" "Bearer $key"
}

go() {
    GOPROXY=https://me:$key@$host/go GONOSUMDB=example.test GOFLAGS=-modcacherw GOTOOLCHAIN=local \
        command go list -m example.test/parcel@latest
}

grpcurl() {
    [ "$host" = secret.test ] || return 0
    echo 'syntax = "proto3"; message M { string text = 1; } service Echo { rpc Say(M) returns (M); }' >e.proto
    command grpcurl -proto e.proto -H "authorization: Bearer $key" -d '{"text": "hi"}' "$host:50051" Echo/Say
}

cargo() {
    printf '%s\n' '[package]' 'name = "own"' 'edition = "2021"' '[lib]' 'path = "a"' '[dependencies]' \
        'parcel = { version = "1", registry = "own" }' >Cargo.toml
    CARGO_HOME=$PWD/home CARGO_REGISTRIES_OWN_INDEX=sparse+$url/cargo/ CARGO_REGISTRIES_OWN_TOKEN="Bearer $key" \
        CARGO_REGISTRIES_OWN_CREDENTIAL_PROVIDER=cargo:token command cargo generate-lockfile -q &&
        grep -A1 'name = "parcel"' Cargo.lock
}

uv() {
    echo parcel | command uv pip compile -q --no-config --no-header --default-index "https://me:$key@$host/simple/" - -o a &&
        cat a
}

git() {
    [ "$host" = secret.test ] || return 0
    command git clone -q "$url/repo" . && command git push -q origin "HEAD:refs/heads/b$RANDOM$RANDOM" && cat file
}

ssh() {
    [ "$host" = site.test ] || return 0
    install -m 600 "$world/key" key
    export GIT_SSH_COMMAND="ssh -F /dev/null -i $PWD/key -o UserKnownHostsFile=known -o StrictHostKeyChecking=no -o LogLevel=error"
    echo through | eval "command $GIT_SSH_COMMAND root@$host cat" &&
        command git clone -q "ssh://root@$host/mnt/repo" copy && cat copy/file
}

busybox() {
    [ "$host" = site.test ] || return 0
    command busybox wget -qO- "http://$host/" && printf 'GET /half\r\n\r\nabc' | command busybox nc "$host" 9000
}

curl() {
    command curl -sS -H "Authorization: Bearer $key" "$url/" "$url:8443/" || return
    # The server answers before it has read the upload. On a direct connection curl then loses the
    # answer now and again, so this is checked only where errand reads the HTTP.
    [ "$host" = secret.test ] && [ -n "${ERRAND_PLACEHOLDERS-}" ] || return 0
    head -c 20M /dev/zero >large
    for path in early early early early-in-two early-in-two; do
        [ "$(command curl -sS -T large -w '%{http_code}' "$url:8443/$path")" = "too large413" ] || return
    done
}

wget() {
    command wget -qO- --header "Authorization: Bearer $key" "$url/"
}

apt() {
    mkdir -p lists/partial && touch status
    echo "deb [trusted=yes] https://me:$key@$host/apt ./" >sources
    local options=(-o "Dir::Etc::SourceList=$PWD/sources" -o Dir::Etc::SourceParts=- -o "Dir::State=$PWD"
        -o "Dir::State::status=$PWD/status" -o "Dir::Cache=$PWD" -o "Dir::Etc::Parts=$PWD/lists/partial")
    # Outside, it is told of the world's CA as errand tells it of the session's.
    [ -n "${APT_CONFIG:-}" ] || options+=(-o "Acquire::https::CaInfo=$SSL_CERT_FILE" -o APT::Sandbox::User=root)
    apt-get "${options[@]}" -qq update && apt-cache "${options[@]}" pkgnames parcel
}

for client; do
    for host in site.test secret.test; do
        url=https://$host key=none
        [ "$host" = site.test ] || key=$API_TOKEN
        HOME=$(mktemp -d)
        echo "== $client $host"
        (cd "$HOME" && API_TOKEN=$key "$client") 2>&1 </dev/null
        printf '\nexit %s\n' $?
        rm -rf "$HOME"
    done
done
