/* What the machine stands on: a lane and a TCP leg. */

/* The scenario. It comes from the environment, so that one verifier serves all of them. */
hidden byte lossy, fault, forbidden, most_calls, most_bytes[2];
hidden int allowed;

byte me; /* the end that is acting */
hidden byte moved, resets, waits, from, slot, message, holds, raw;

bit has_broken, has_died;
bit in_doubt;	/* the lane broke, and a reader could not tell where the leg resumes */
bit connection; /* the first, or the one that takes its lane as a spare */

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
	unsigned received_unseen : 3; /* the kernel counts these too */
	unsigned lost : 3;	      /* sent, and never to be acknowledged */
	bit is_taken_in;
	bit fin;
	bit shut_read;
	bit aborts;
	bit is_closed;
	bit error;
	bit own_error; /* leg->error, which only a call through us can see */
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
#define leg_unacknowledged (LEG.length - has_arrived(LEG) + LEG.lost)
#define leg_was_ended_early (fin_has_arrived(FAR_LEG) && !LEG.received_unseen && leg_unacknowledged)

#define leg_is_over (leg_is_reset || (LEG.fin && !leg_unacknowledged && fin_has_arrived(FAR_LEG)))

/* The kernel counts a FIN as a byte, and after a reset does not say whether one came. */
#define leg_has_received                                                                           \
	(LEG.received_unseen + (leg_is_over && fin_has_arrived(FAR_LEG)) <=                        \
	 (leg_is_over && !R.hands_over))

/* After a FIN, the kernel reports a reset to writers only. */
inline strike(near, far)
{
	legs[near].error = legs[near].error || (!leg_is_reset && !fin_has_arrived(legs[far]));
	legs[far].fin = fin_has_arrived(legs[far]);
	legs[far].lost = legs[far].lost + legs[far].length - has_arrived(legs[far]);
	legs[far].length = has_arrived(legs[far])
}

inline reset_both()
{
	strike(0, 1);
	strike(1, 0);
	leg_is_reset = true
}

/* It also forgets a FIN, so that a read gets the error that was for writers. */
inline leg_reset()
{
	LEG.error = !leg_is_reset || LEG.error || fin_has_arrived(FAR_LEG);
	reset_both();
	FAR_LEG.length = 0
}

#define refuses_bytes(leg) (leg.is_closed || (leg.shut_read && leg.fin))

inline leg_send(value)
{
	assert(!LEG.fin);
	LEG.sent++;
	if
	:: refuses_bytes(FAR_LEG) -> LEG.lost++; reset_both()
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

/* One call, so no other reader comes between its bytes. */
inline leg_skip_all()
{
	do
	:: leg_unread -> leg_skip()
	:: else -> break
	od;
	skip
}

inline leg_close()
{
	if
	:: LEG.aborts || leg_unread -> reset_both()
	:: else -> LEG.fin = LEG.fin || !leg_is_reset
	fi;
	LEG.is_closed = true
}

inline leg_open()
{
	for (slot : 0 .. LEG_SLOTS - 1) {
		LEG.bytes[slot] = 0
	}
	LEG.length = 0; LEG.sent = 0; LEG.received = 0; LEG.received_unseen = 0; LEG.lost = 0;
	LEG.is_taken_in = 0; LEG.fin = 0; LEG.shut_read = 0; LEG.aborts = 0; LEG.is_closed = 0;
	LEG.error = 0; LEG.own_error = 0;
	leg_is_reset = false
}

/*
 * The lane. A lossless one delivers at once. On a lossy one, bytes, notes, acknowledgements and
 * credit each take their time, and each end finds out about a break for itself, or never. The
 * adapter acknowledges whether or not the process runs.
 */

#define CLOSED 0
#define READY 1
#define SWITCH 2
#define REACHED 3
#define LEAVE 4
#define FOLLOW 5
#define RESEND 6
#define RESENT 7
#define RENEW 8
#define END 9
#define BYTE 10
#define REPORT 11 /* plus the position */

typedef Lane {
	byte bytes[3];
	unsigned news : 10;
	unsigned next_epochs_news : 10;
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
#define lane_unread (LANE.arrived - LANE.consumed)
#define released (lossy -> LANE.credited : FAR_LANE.consumed)

inline arrive()
{
	if
	:: message == BYTE -> FAR_LANE.arrived++
	:: message >= REPORT -> FAR_LANE.credited = (lossy -> message - REPORT : 0)
	:: message < BYTE && has(FAR_LANE.news, RENEW) && fault != NO_EPOCHS ->
		FAR_LANE.next_epochs_news = FAR_LANE.next_epochs_news | 1 << message
	:: else -> FAR_LANE.news = FAR_LANE.news | 1 << message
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
