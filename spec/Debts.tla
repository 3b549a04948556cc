------------------------------- MODULE Debts --------------------------------
(* Credit that is spent and has not come back, under each algorithm. Time is  *)
(* in ticks. Refill is the time that an empty bucket takes to fill, the       *)
(* length of a sliding window, or a permit's ttl.                             *)
(*                                                                            *)
(* A debt is a tuple. Entry i counts the credits that come back in i ticks.   *)
(* A bucket uses only the last entry, and counts in 1/Refill of a credit.     *)
EXTENDS Integers

CONSTANTS Algorithm,        \* "bucket", "sliding" or "concurrency"
          Refill

Max(a, b) == IF a > b THEN a ELSE b
Min(a, b) == IF a < b THEN a ELSE b
Less(ticks) == Max(0, ticks - 1)

RECURSIVE Sum(_, _)
Sum(tuple, n) == IF n = 0 THEN 0 ELSE tuple[n] + Sum(tuple, n - 1)

Ticks == 1..Refill
Credit == IF Algorithm = "bucket" THEN Refill ELSE 1

Spent(credits) == [i \in Ticks |-> IF i = Refill THEN credits * Credit ELSE 0]
Zero == Spent(0)
Plus(d, e) == [i \in Ticks |-> d[i] + e[i]]
Minus(d, e) == [i \in Ticks |-> Max(0, d[i] - e[i])]

(* A credit that is partly back cannot be spent. *)
Used(d) == (Sum(d, Refill) + Credit - 1) \div Credit

(* As much of a debt as fits in a part. *)
Within(d, part) == [i \in Ticks |-> Min(d[i], Max(0, part * Credit - Sum(d, i - 1)))]

(* A debt one tick later. A bucket's part refills in proportion to its size. *)
Aged(d, part) ==
    IF Algorithm = "bucket" THEN [d EXCEPT ![Refill] = Max(0, @ - part)]
    ELSE [i \in Ticks |-> IF i = Refill THEN 0 ELSE d[i + 1]]
=============================================================================
