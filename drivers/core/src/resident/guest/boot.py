from sys import stdin

exec(stdin.buffer.read(int(stdin.buffer.readline())))
