/* What the machine stands on: a lane and a TCP leg. A byte's value is its place in its stream. */

/* The scenario. It comes from the environment, so that one verifier serves all of them. */
hidden byte lossy, fault, most_calls, most_bytes[2];
hidden short allowed;

byte me; /* the end that is acting */
hidden byte moved, resets, waits, from, slot, message, holds;

bit has_broken, has_died;
bit in_doubt; /* the lane broke at a moment for which the manual promises only a reset */

/*
 * The TCP leg. `bytes` are those sent from this end; the first have arrived, and the rest wait. The
 * kernel serves it whether or not the process runs.
 */

#define RECEIVE_BUFFER 1
#define SEND_BUFFER 1
#define LEG_SLOTS 6
#define HEADER 8 /* plus the position that it names */

typedef Leg {
	byte bytes[LEG_SLOTS];
	unsigned length : 3;
	unsigned sent : 4;
	unsigned received : 4;
	unsigned heirs_received : 3; /* which `received` lacks until the next lease */
	bit is_taken_in;
	bit fin;
	bit shut_read;
	bit aborts;
	bit is_closed;
	bit error;
	bit own_error; /* leg->error, which an heir cannot see */
}

Leg legs[2];
bit leg_is_reset;
#define LEG legs[me]
#define FAR_LEG legs[1 - me]

#define window(leg) (leg.is_taken_in -> LEG_SLOTS : RECEIVE_BUFFER)
#define has_arrived(leg) (leg.length < window(leg) -> leg.length : window(leg))
#define fin_has_arrived(leg) (leg.fin && leg.length <= window(leg))
#define leg_unread has_arrived(FAR_LEG)
#define leg_is_full (LEG.length >= RECEIVE_BUFFER + SEND_BUFFER)
#define leg_has_hung_up (leg_is_reset || fin_has_arrived(FAR_LEG))
#define leg_is_established (!leg_has_hung_up && !LEG.fin)

/* After a FIN, the kernel reports a reset to writers only. */
inline strike(near, far)
{
	legs[near].error = legs[near].error || (!leg_is_reset && !fin_has_arrived(legs[far]));
	legs[far].fin = fin_has_arrived(legs[far]);
	legs[far].length = has_arrived(legs[far])
}

inline reset_both()
{
	strike(0, 1);
	strike(1, 0);
	leg_is_reset = true
}

inline leg_reset()
{
	LEG.error = !leg_is_reset || LEG.error;
	reset_both();
	FAR_LEG.length = 0
}

#define refuses_bytes(leg) (leg.is_closed || (leg.shut_read && leg.fin))

inline leg_send(value)
{
	assert(!LEG.fin);
	LEG.sent++;
	if
	:: refuses_bytes(FAR_LEG) -> reset_both()
	:: else -> LEG.bytes[LEG.length] = value; LEG.length++
	fi
}

inline leg_drop()
{
	if
	:: FAR_LEG.length > window(FAR_LEG) && refuses_bytes(LEG) -> reset_both()
	:: else
	fi;
	for (slot : 0 .. LEG_SLOTS - 2) {
		FAR_LEG.bytes[slot] = FAR_LEG.bytes[slot + 1]
	}
	FAR_LEG.bytes[LEG_SLOTS - 1] = 0;
	FAR_LEG.length--
}

inline leg_skip()
{
	leg_drop();
	LEG.received++
}

inline leg_close()
{
	if
	:: LEG.aborts || leg_unread -> reset_both()
	:: else -> LEG.fin = LEG.fin || !leg_is_reset
	fi;
	LEG.is_closed = true
}

/*
 * The lane. A lossless one delivers at once. On a lossy one, bytes, notes, acknowledgements and
 * credit each take their time, and each end finds out about a break for itself, or never. The
 * adapter acknowledges whether or not the process runs.
 */

#define END 0
#define CLOSED 1
#define READY 2
#define SWITCH 3
#define REACHED 4
#define LEAVE 5
#define FOLLOW 6
#define RESEND 7
#define RENEW 8
#define BYTE 9
#define REPORT 10 /* plus the position */

typedef Lane {
	byte bytes[3];
	unsigned news : 9;
	unsigned next_epochs_news : 9;
	unsigned sent : 2;
	unsigned credited : 2;
	unsigned arrived : 2;
	unsigned consumed : 2;
	unsigned switch_value : 4;
	unsigned resend_value : 2;
	bit awaits_delivery;
	bit broken;
}

Lane lanes[2];
chan wires[2] = [10] of { byte };
#define LANE lanes[me]
#define FAR_LANE lanes[1 - me]

#define has(set, note) ((set >> note) & 1)
#define with_end(note) (1 << note | (note == CLOSED -> 1 << END : 0))
#define lane_unread (LANE.arrived - LANE.consumed)
#define released (lossy -> LANE.credited : FAR_LANE.consumed)

inline arrive()
{
	if
	:: message == BYTE -> FAR_LANE.arrived++
	:: message >= REPORT -> FAR_LANE.credited = (lossy -> message - REPORT : 0)
	:: message < BYTE && has(FAR_LANE.news, RENEW) && fault != NO_EPOCHS ->
		FAR_LANE.next_epochs_news = FAR_LANE.next_epochs_news | with_end(message)
	:: else -> FAR_LANE.news = FAR_LANE.news | with_end(message)
	fi
}

inline post(what)
{
	message = what;
	LANE.awaits_delivery = LANE.awaits_delivery || (lossy && message != BYTE);
	if
	:: !lossy -> arrive()
	:: lossy && !LANE.broken -> wires[me] ! message
	:: else
	fi
}

inline lose_wire()
{
	do
	:: nempty(wires[me]) -> wires[me] ? _
	:: empty(wires[me]) -> break
	od;
	skip
}

inline lane_abandon()
{
	LANE.broken = true;
	FAR_LANE.broken = FAR_LANE.broken || !lossy
}

inline lane_renew()
{
	LANE.consumed = (fault == UNREAD_KEPT -> LANE.consumed : LANE.arrived);
	LANE.news = LANE.next_epochs_news;
	LANE.next_epochs_news = 0
}

/* A destroyed lane's peer is told so, unless the link is dead. Then only a post finds it out. */
#define finds_out(end) (lanes[1 - end].broken && (!has_broken || machine_needs_probes(machines[end])))
#define transport_is_busy(end)                                                                     \
	(len(wires[end]) ||                                                                        \
	 (lossy && !lanes[end].broken && (lanes[end].awaits_delivery || finds_out(end))))

inline transport_step()
{
	if
	:: len(wires[me]) && !FAR_LANE.broken -> wires[me] ? message; arrive()
	:: len(wires[me]) && FAR_LANE.broken -> lose_wire(); LANE.broken = true
	:: !len(wires[me]) && LANE.awaits_delivery -> LANE.awaits_delivery = false
	:: else -> LANE.broken = true
	fi
}
