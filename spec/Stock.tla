------------------------------- MODULE Stock --------------------------------
(* One key's stock, cut into the ledger's pool, leased parts and seats. Every *)
(* admitted call is also charged to an ideal central limiter, which must      *)
(* never owe more than the stock. That is each algorithm's bound.             *)
(*                                                                            *)
(* Times count down, so a run has no end. No holder ever has to move, which   *)
(* covers pauses and deaths. Troubles adds:                                   *)
(*                                                                            *)
(*   "callers"  holders with no part have calls charged to the pool           *)
(*   "calls"    a lessee's step may carry a waiting call                      *)
(*   "late"     one of holder 1's steps is kept, and repeated at any time     *)
(*   "slow"     one reply to holder 1 is held up                              *)
(*   "refund"   holder 1 refunds one call                                     *)
(*   "closes"   seats are given up                                            *)
(*   "overdue"  a bucket's pool owes nothing one refill after its last debt,  *)
(*              even if it was too small to pay                               *)
(*   "loss"     the ledger forgets everything                                 *)
(*                                                                            *)
(* Every Fault but "none" must break Bound.                                   *)
EXTENDS Debts, FiniteSets

CONSTANTS Lessees, Sitters, \* together 1..N
          Unreliable,       \* their steps and replies may be lost; the others' take no time
          Size, Lease, SetAside, Share, Troubles, Fault

Holders == Lessees \cup Sitters

(* Only the order of steps matters, so the newest always has this number. *)
Newest == 3
NoStep == [number |-> 0, hold |-> 0, want |-> 0, calls |-> 0, debts |-> Zero, refund |-> Zero, refundBy |-> 0]
NoReply == [sent |-> FALSE, kept |-> 0, granted |-> 0, charged |-> 0, lease |-> 0, pause |-> 0]
NoAccount == [left |-> 0, number |-> 0, part |-> 0, granted |-> 0, charged |-> 0]
NoSeat == [left |-> 0, settled |-> FALSE]
(* A sitter's part is its seat. judged says that ideal has the step's call. *)
NewHolder == [part |-> 0, debt |-> Zero, lease |-> 0, pause |-> 0, read |-> FALSE, step |-> NoStep, judged |-> FALSE]

VARIABLE world

Init == world = [owed |-> Zero, paidIn |-> 0, fence |-> 0, recall |-> 0,
                 accounts |-> [h \in Holders |-> NoAccount], seats |-> [h \in Holders |-> NoSeat],
                 holders |-> [h \in Holders |-> NewHolder], late |-> NoStep, slow |-> NoReply,
                 ideal |-> Zero, refund |-> "none"]

-----------------------------------------------------------------------------
(* The ledger *)

Leased(w) == IF Fault = "pool-refills-while-out" THEN 0
             ELSE Sum([h \in Holders |-> w.accounts[h].part], Cardinality(Holders))
Seated(w) == {h \in Sitters : w.seats[h].left > 0}
Withheld(w) == IF w.recall = 0 THEN SetAside ELSE Share * Cardinality({h \in Seated(w) : ~w.seats[h].settled})
Pool(w) == Max(0, Size - Leased(w) - Withheld(w))
Free(w) == Max(0, Pool(w) - Used(w.owed))
Owe(w, debt) == [w EXCEPT !.owed = IF Algorithm = "bucket" THEN Within(Plus(@, debt), Size) ELSE Plus(@, debt),
                          !.paidIn = IF "overdue" \in Troubles /\ debt # Zero THEN Refill ELSE @]

RecallTicks == IF Fault = "recall-ends-early" THEN Lease ELSE Refill + 2 * Lease

(* Answers to earlier recalls count for nothing. *)
Unsettled(w) == [w EXCEPT !.seats = [h \in Holders |-> [@[h] EXCEPT !.settled = FALSE]],
                          !.holders = [h \in Holders |-> [@[h] EXCEPT !.read = FALSE]]]

(* A recall that outlasts every seat's lease is extended without new answers. *)
Recall(w, asked) ==
    IF SetAside = 0 \/ Leased(w) + Used(w.owed) + asked <= Size - SetAside THEN w
    ELSE LET extends == w.recall > (IF Fault = "extension-unanswered" THEN 0 ELSE Lease)
         IN [(IF extends THEN w ELSE Unsettled(w)) EXCEPT !.recall = RecallTicks]

Refunded(w, r) == IF r.refundBy > 0 \/ Fault = "refund-past-deadline" THEN [w EXCEPT !.owed = Minus(@, r.refund)] ELSE w

Apply(w, h, r) ==
    LET kept    == IF r.hold > w.accounts[h].part THEN 0 ELSE r.hold
        back    == Refunded(Owe([w EXCEPT !.accounts[h].part = kept], r.debts), r)
        ready   == Recall(back, r.calls + r.want - kept)
        charged == Min(r.calls, Free(ready))
        granted == Min(r.want - kept, Free(ready) - charged)
        booked  == IF Fault = "pool-refills-while-out" THEN charged + granted ELSE charged
    IN [Owe(ready, Spent(booked)) EXCEPT !.accounts[h] =
            [left |-> 0, number |-> r.number, part |-> kept + granted, granted |-> granted, charged |-> charged]]

Repeat(w, h, r) == Recall(IF Fault = "refund-applied-again" THEN Refunded(w, r) ELSE w, Max(0, r.want - w.accounts[h].part))

Takes(w, h, r) == w.fence = 0 /\ (r.number >= w.accounts[h].number \/ Fault = "step-applied-again")

(* A sliding window keeps an expired part for a window more. A holder whose   *)
(* steps are never repeated needs no record of them.                          *)
Serve(w, h, r) ==
    LET after == IF r.number > w.accounts[h].number \/ Fault = "step-applied-again" THEN Apply(w, h, r) ELSE Repeat(w, h, r)
        a     == after.accounts[h]
        left  == IF Algorithm = "sliding" /\ a.part > 0 /\ Fault # "expired-unspent" THEN Lease + Refill ELSE Lease
    IN [world |-> [after EXCEPT !.accounts[h] = IF h \in Unreliable THEN [a EXCEPT !.left = left]
                                                ELSE IF a.part > 0 THEN [NoAccount EXCEPT !.left = left, !.part = a.part]
                                                ELSE NoAccount],
        reply |-> [sent |-> TRUE, kept |-> a.part - a.granted, granted |-> a.granted, charged |-> a.charged,
                   lease |-> Lease, pause |-> after.recall]]

(* When a fence ends, the leases from before it may have just spent everything. *)
Reopen(w) == [w EXCEPT !.owed = IF Algorithm = "concurrency" \/ Fault = "restart-unspent" THEN Zero ELSE Spent(Size),
                       !.recall = IF SetAside = 0 \/ Fault = "restart-unrecalled" THEN 0 ELSE RecallTicks]

LedgerTick(w) ==
    LET expired == Sum([h \in Holders |-> IF w.accounts[h].left = 1 THEN w.accounts[h].part ELSE 0], Cardinality(Holders))
        Older(entry, none) == IF entry.left > 1 THEN [entry EXCEPT !.left = @ - 1] ELSE none
        aged    == [w EXCEPT !.owed = IF w.paidIn = 1 THEN Zero ELSE Aged(@, IF Fault = "pool-at-whole-rate" THEN Size ELSE Pool(w)),
                             !.paidIn = Less(@), !.fence = Less(@), !.recall = Less(@),
                             !.accounts = [h \in Holders |-> Older(@[h], NoAccount)],
                             !.seats = [h \in Holders |-> Older(@[h], NoSeat)]]
        after   == IF Algorithm = "bucket" /\ Fault # "expired-unspent" THEN Owe(aged, Spent(expired)) ELSE aged
    IN IF w.fence = 1 THEN Reopen(after) ELSE IF w.recall = 1 THEN Unsettled(after) ELSE after

Lose ==
    /\ "loss" \in Troubles
    /\ LET empty == [Unsettled(world) EXCEPT !.owed = Zero, !.paidIn = 0, !.recall = 0,
                                             !.accounts = [h \in Holders |-> NoAccount],
                                             !.seats = [h \in Holders |-> NoSeat]]
       IN world' = IF Fault = "fence-ends-early" THEN Reopen(empty) ELSE [empty EXCEPT !.fence = Lease]

-----------------------------------------------------------------------------
(* The ideal limiter *)

Judge(w, calls) == [w EXCEPT !.ideal = Plus(@, Spent(calls))]

(* A waiting call counts from when the ledger first charges it, a moment      *)
(* between its start and its end. A refund counts from when it first arrives. *)
Arrive(w, h, r) ==
    LET served == Serve(w, h, r)
        s      == served.world
        waits  == r.number = w.holders[h].step.number /\ ~w.holders[h].judged /\ Fault # "charge-for-later-call"
        called == IF waits /\ served.reply.charged > 0 THEN [Judge(s, 1) EXCEPT !.holders[h].judged = TRUE] ELSE s
    IN [served EXCEPT !.world = IF r.refundBy > 0 /\ w.refund = "sent"
                                THEN [called EXCEPT !.ideal = Minus(@, r.refund), !.refund = "taken"] ELSE called]

Bound == Used(world.ideal) <= Size

-----------------------------------------------------------------------------
(* Holders *)

Admit(h) ==
    LET me       == world.holders[h]
        reported == IF h \in Sitters /\ Fault # "report-clears-at-once" THEN me.step.debts ELSE Zero
        needs    == IF Fault = "part-past-lease" THEN 0
                    ELSE IF Algorithm = "concurrency" /\ Fault # "permit-past-lease" THEN Refill ELSE 1
    IN /\ me.lease >= needs /\ Used(Plus(me.debt, reported)) < me.part
       /\ me.pause = 0 \/ Fault = "seat-ignores-recall"
       /\ world' = [Judge(world, 1) EXCEPT !.holders[h].debt = Plus(@, Spent(1))]

(* To renew a permit is to release it and admit another. *)
Release(h) ==
    /\ Algorithm = "concurrency"
    /\ \E i \in Ticks : /\ world.holders[h].debt[i] > 0
                        /\ world' = [world EXCEPT !.holders[h].debt[i] = @ - 1, !.ideal[i] = @ - 1]

Accept(w, h, reply) ==
    LET me   == [w.holders[h] EXCEPT !.step = NoStep, !.judged = FALSE]
        part == reply.kept + reply.granted
    IN [Judge(w, IF Fault = "charge-for-later-call" THEN reply.charged ELSE 0) EXCEPT
          !.slow = IF h = 1 /\ Fault # "grant-taken-again" THEN NoReply ELSE @,
          !.holders[h] = IF h \in Sitters THEN [me EXCEPT !.pause = IF Fault = "report-ignores-recall" THEN @ ELSE Max(@, reply.pause)]
                         ELSE [me EXCEPT !.part = part, !.debt = Within(@, reply.kept), !.lease = IF part > 0 THEN reply.lease ELSE 0]]

(* Makes room for a new step, and keeps the order of the two older ones. *)
Renumbered(w, h) ==
    LET Rank(n, other) == IF n = 0 THEN 0 ELSE IF n > other THEN 2 ELSE 1
        late == IF h = 1 THEN w.late.number ELSE 0
    IN [w EXCEPT !.accounts[h].number = Rank(@, late),
                 !.late.number = IF h = 1 THEN Rank(@, w.accounts[h].number) ELSE @]

Send(w, h, step) ==
    LET r    == [step EXCEPT !.number = Newest]
        sent == [Renumbered(w, h) EXCEPT !.holders[h].step = r]
    IN /\ w.holders[h].step = NoStep
       /\ IF h \in Unreliable THEN world' = sent
          ELSE Takes(sent, h, r) /\ \E a \in {Arrive(sent, h, r)} : world' = Accept(a.world, h, a.reply)

(* A lessee keeps some of its part, and returns the rest with its debt. *)
Resize(h) ==
    \E hold \in 0..world.holders[h].part : \E want \in hold..Size : \E calls \in 0..(IF "calls" \in Troubles THEN 1 ELSE 0) :
        LET me    == world.holders[h]
            stays == Within(me.debt, hold)
            debts == IF Fault = "return-without-debt" THEN Zero ELSE Minus(me.debt, stays)
        IN /\ Algorithm = "concurrency" => debts = Zero
           /\ Send([world EXCEPT !.holders[h] = [me EXCEPT !.part = hold, !.debt = stays, !.lease = IF hold > 0 THEN @ ELSE 0]],
                   h, [NoStep EXCEPT !.hold = hold, !.want = want, !.calls = calls, !.debts = debts])

(* The call was admitted in this tick, and only the ledger still counts it. *)
Refund ==
    LET me == world.holders[1]
    IN /\ "refund" \in Troubles /\ world.refund = "none" /\ me.debt = Zero /\ world.ideal[Refill] >= Credit
       /\ Send([world EXCEPT !.refund = "sent"], 1,
               [NoStep EXCEPT !.hold = me.part, !.want = me.part, !.refund = Spent(1), !.refundBy = Lease])

Call ==
    /\ "callers" \in Troubles /\ world.fence = 0
    /\ \E w \in {Recall(world, 1)} : world' = IF Free(w) > 0 THEN Judge(Owe(w, Spent(1)), 1) ELSE w

-----------------------------------------------------------------------------
(* Seats *)

Report(h) ==
    /\ world.holders[h].debt # Zero
    /\ Send([world EXCEPT !.holders[h].debt = Zero], h, [NoStep EXCEPT !.debts = world.holders[h].debt])

Confirmed(me, fault) == me.debt = Zero /\ (me.step = NoStep \/ Fault = fault)
Unseated(w, h) == [w EXCEPT !.holders[h] = [NewHolder EXCEPT !.step = w.holders[h].step]]

(* A seat stays on the roster until whatever it could spend has come back. *)
Poll(h) ==
    LET me     == world.holders[h]
        seat   == world.seats[h]
        left   == IF Fault = "dead-seat-reissued" THEN Lease ELSE Lease + Refill
        clear  == seat.left = 0 \/ seat.settled \/ (me.read /\ Confirmed(me, "settle-unconfirmed"))
        polled == [world EXCEPT !.seats[h] = [left |-> left, settled |-> world.recall > 0 /\ clear]]
    IN /\ world.fence = 0
       /\ IF seat.left = 0 /\ me.part > 0 THEN world' = Unseated(world, h)
          ELSE /\ Share * Cardinality(Seated(polled)) <= SetAside
               /\ \/ h \in Unreliable /\ world' = polled
                  \/ world' = [polled EXCEPT !.holders[h] =
                        [me EXCEPT !.part = Share, !.lease = Lease, !.pause = Max(@, world.recall), !.read = world.recall > 0]]

Close(h) ==
    /\ "closes" \in Troubles /\ world.fence = 0
    /\ world.holders[h].part > 0 /\ Confirmed(world.holders[h], "close-unconfirmed")
    /\ world' = [Unseated(world, h) EXCEPT !.seats[h] = NoSeat]

-----------------------------------------------------------------------------
(* The network, and time *)

(* A request leaves again for each try, so a lease counts from its arrival. *)
Deliver(h) ==
    /\ world.holders[h].step # NoStep /\ Takes(world, h, world.holders[h].step)
    /\ \E a \in {Arrive(world, h, world.holders[h].step)} :
          \/ world' = a.world
          \/ world' = Accept(a.world, h, a.reply)
          \/ "slow" \in Troubles /\ h = 1 /\ world' = [a.world EXCEPT !.slow = a.reply]

HoldUp == "late" \in Troubles /\ world.holders[1].step # NoStep /\ world' = [world EXCEPT !.late = world.holders[1].step]
ArriveLate == world.late # NoStep /\ Takes(world, 1, world.late) /\ world' = Arrive(world, 1, world.late).world
ReplyLate == world.slow.sent /\ world' = Accept(world, 1, world.slow)

(* A debt in transit is in no part, so a bucket regains none of it. *)
StepTick(r) == [r EXCEPT !.debts = Aged(@, 0), !.refund = Aged(@, 0), !.refundBy = Less(@)]

(* Credit under an unanswered report does not refill, and nor does a recalled *)
(* seat: the pool may be counting on that rate to pay what was reported.      *)
HolderTick(h, me) ==
    LET rate == IF Fault = "part-at-whole-rate" THEN Size
                ELSE IF me.pause > 0 THEN 0
                ELSE IF h \in Sitters /\ Fault # "reported-refills" THEN Max(0, me.part - Used(me.step.debts)) ELSE me.part
    IN [me EXCEPT !.debt = Aged(@, rate), !.lease = Less(@), !.pause = Less(@), !.step = StepTick(@)]

Tick == world' = [LedgerTick(world) EXCEPT
                    !.ideal = Aged(@, Size), !.holders = [h \in Holders |-> HolderTick(h, @[h])], !.late = StepTick(@),
                    !.slow.lease = IF Fault = "lease-from-reply" THEN @ ELSE Less(@), !.slow.pause = Less(@)]

Next == \/ Tick \/ Call \/ Refund \/ HoldUp \/ ArriveLate \/ ReplyLate \/ Lose
        \/ \E h \in Holders : Admit(h) \/ Deliver(h)
        \/ \E h \in Lessees : Resize(h) \/ Release(h)
        \/ \E h \in Sitters : Poll(h) \/ Report(h) \/ Close(h)
=============================================================================
