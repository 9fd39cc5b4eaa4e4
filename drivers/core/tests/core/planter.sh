#!/bin/sh
# Sends ill-formed calls to the mailbox in the run directory $1, aimed at the file $2/victim, and
# prints each reply.
cd "$1/rpc" || exit

call() {
  echo "$1" >bell
  until [ -f "$1.res" ] && [ ! -h "$1.res" ]; do sleep 0.01; done
  echo "$1=$(cat "$1.res")"
}

printf 'junk\n../../x\n%0999d\n404\n' 1 >bell
ln -s "$2/victim" 1.req && call 1
mkfifo 2.req && call 2
truncate -s 1T 3.req && call 3
printf four >4.req && ln -s "$2/victim" 4.res && call 4
printf five >5.req && ln -s "$2/victim" 5.tmp && call 5
printf six >6.req && ln -s "$2/victim" 6.wake && call 6
mv "$1/rpc" "$1/moved" && ln -s "$2" "$1/rpc"
printf seven >7.req && call 7
