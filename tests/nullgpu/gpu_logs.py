"""What the null GPU's logs say: counts, whether NCCL could deadlock, and races between streams."""

import json
from collections import Counter, defaultdict, deque
from itertools import groupby

FUSED_ATTENTION = {"flash": "flash_fwd", "efficient": "fmha_cutlass", "cudnn": "cudnn attention"}


def read_log(path):
    return Log(map(json.loads, path.read_text().splitlines()))


class Log(list):
    """One rank's lines, in the order of its calls."""

    def of(self, kind, name=None):
        return [line for line in self if line["kind"] == kind and name in (None, line["name"])]

    def part(self, name):
        """The lines between the last mark of this name and the next mark."""
        marks = [at for at, line in enumerate(self) if line["kind"] == "mark"]
        start = max(at for at in marks if self[at]["name"] == name)
        return Log(self[start + 1 : next((at for at in marks if at > start), None)])

    @property
    def launches(self):
        return len(self.of("kernel")) + len(self.of("product"))

    @property
    def syncs(self):
        return len(self.of("sync"))

    @property
    def copies(self):
        return len(self.of("copy", "d2d"))

    @property
    def sent(self):
        """In bytes, if the collectives are rings."""
        total = 0
        for call in self.of("nccl"):
            others = call["ranks"] - 1
            times = {"recv": 0, "send": 1, "broadcast": 1, "all_reduce": 2 * others / call["ranks"]}
            total += call["bytes"] * times.get(call["name"], others)
        return total

    @property
    def traffic(self):
        """Bytes by the call's name and dtype."""
        total = Counter()
        for call in self.of("nccl"):
            total[call["name"], call["dtype"]] += call["bytes"]
        return total

    @property
    def attention(self):
        """The kinds of fused kernels that ran."""
        names = {kernel["name"] for kernel in self.of("kernel")}
        return {kind for kind, word in FUSED_ATTENTION.items() if any(word in n for n in names)}

    @property
    def nccl_threads(self):
        return {line["thread"] for line in self.of("nccl") + self.of("communicator")}


def find_deadlock(logs):
    """None if the ranks' NCCL calls complete even when each blocks until its peers make theirs.

    NCCL promises no more: with several communicators, all ranks must launch in one order, and only
    the calls of one group may advance together. Making and destroying a communicator block too.
    """
    queues = [deque(_launches(log)) for log in logs]
    while any(queues):
        meetings = defaultdict(dict)
        for queue in filter(None, queues):
            for call in queue[0]:
                meetings[_channel(call)].setdefault(call["index"], (call, queue[0]))
        met = [
            list(members.values())
            for channel, members in meetings.items()
            if len(members) == channel[-1]
        ]
        if not met:
            heads = (f"rank {r} in {_spelled(q[0][0])}" for r, q in enumerate(queues) if q)
            return "the ranks wait for each other: " + "; ".join(heads)
        for members in met:
            if len({_terms(call) for call, _ in members}) > 1:
                return "calls do not match: " + "; ".join(_spelled(call) for call, _ in members)
            for call, launch in members:
                launch.remove(call)
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()
    return None


def _launches(log):
    calls = (line for line in log if line["kind"] in ("nccl", "communicator"))
    return (list(group) for _, group in groupby(calls, lambda call: call.get("group") or id(call)))


def _channel(call):
    """Calls on one channel match in order. It ends with the number of ranks that take part."""
    if call["name"] not in ("send", "recv"):
        return call["comm"], call["ranks"]
    ends = call["index"], call["peer"]
    return call["comm"], *(ends if call["name"] == "send" else ends[::-1]), len(set(ends))


def _terms(call):
    """What all who take part must agree on."""
    what = () if call["name"] in ("send", "recv") else (call["name"], call.get("peer"))
    return *what, call.get("dtype"), call.get("bytes")


def _spelled(call):
    details = ("comm", "index", "ranks", "peer", "dtype", "bytes")
    return f"{call['name']}({', '.join(f'{key}={call[key]}' for key in details if key in call)})"


def find_race(log):
    """None if events order all uses of the same memory on two streams, unless both only read.

    Memory that is freed under a collective and handed out again shows as such a pair.
    """
    clocks, events, host = defaultdict(Counter), {}, Counter()  # vector clocks, by stream
    uses = defaultdict(list)
    for line in log:
        stream = line.get("stream")
        if line["kind"] == "sync":
            if "event" in line:
                host |= events.get(line["event"], Counter())
            for passed in clocks if stream is None and "event" not in line else [stream]:
                host |= clocks.get(passed, Counter())
        elif line["name"] == "record":
            events[line["event"]] = clocks[stream].copy()
        elif line["name"] == "wait":
            clocks[stream] |= events.get(line["event"], Counter())
        elif "reads" in line:
            clock = clocks[stream] = clocks[stream] | host
            for other in uses.keys() - {stream}:
                for earlier in uses[other][clock[other] :]:
                    if _conflict(earlier, line) or _conflict(line, earlier):
                        return f"nothing orders {earlier} before {line}"
            uses[stream].append(line)
            clock[stream] = len(uses[stream])
    return None


def _conflict(writer, user):
    spans = user["reads"] + user["writes"]
    return any(max(a, c) < min(b, d) for a, b in writer["writes"] for c, d in spans)
