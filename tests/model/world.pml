/* What the machine stands on: a lane and a TCP leg. A byte's value is its place in its stream. */

/* The scenario. It comes from the environment, so that one verifier serves all of them. */
hidden byte lossy, fault, allowed, most_calls, most_bytes[2];

byte me; /* the end that is acting */
hidden byte moved, resets, waits, from, slot, message;

bit has_broken, has_died;
bit in_doubt; /* the lane broke at one of the moments for which the manual promises only a reset */

typedef Program {
	unsigned sent : 3;
	unsigned received : 3;
	bit is_blind; /* a thread is blocked on the leg alone */
	bit has_pinned;
	bit has_shut_write;
	bit saw_eof;
	bit saw_error;
	bit is_dead;
}

Program programs[2];

/* The TCP leg. `bytes` are those sent from this end; the first have arrived, and the rest wait. */

#define RECEIVE_BUFFER 1
#define SEND_BUFFER 1
#define RESYNC 8 /* the header, plus its offset */

typedef Leg {
	byte bytes[5];
	unsigned length : 3;
	bit is_taken_in;
	bit fin;
	bit shut_read;
	bit aborts;
	bit is_closed;
	bit error;
}

Leg legs[2];
bit leg_is_reset;
#define LEG legs[me]
#define FAR_LEG legs[1 - me]

#define window(leg) (leg.is_taken_in -> 5 : RECEIVE_BUFFER)
#define has_arrived(leg) (leg.length < window(leg) -> leg.length : window(leg))
#define fin_has_arrived(leg) (leg.fin && leg.length <= window(leg))
#define leg_unread has_arrived(FAR_LEG)
#define leg_is_full (LEG.length >= RECEIVE_BUFFER + SEND_BUFFER)
#define is_hung_up (leg_is_reset || fin_has_arrived(FAR_LEG))
#define is_fully_hung_up (leg_is_reset || (LEG.fin && fin_has_arrived(FAR_LEG)))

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
	if
	:: refuses_bytes(FAR_LEG) -> reset_both()
	:: else -> LEG.bytes[LEG.length] = value; LEG.length++
	fi
}

inline leg_drop()
{
	if
	:: leg_unread ->
		if
		:: FAR_LEG.length > window(FAR_LEG) && refuses_bytes(LEG) -> reset_both()
		:: else
		fi;
		for (slot : 0 .. 3) {
			FAR_LEG.bytes[slot] = FAR_LEG.bytes[slot + 1]
		}
		FAR_LEG.bytes[4] = 0;
		FAR_LEG.length--
	:: else
	fi
}

inline leg_take_in()
{
	FAR_LEG.is_taken_in = true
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
 * credit each take their time, and each end finds out about a break for itself, or never.
 */

#define BYTE 0
#define END 1
#define CLOSED 2
#define READY 4
#define SWITCH 8
#define LEAVE 16

typedef Lane {
	unsigned told : 5;
	unsigned news : 5;
	unsigned sent : 2;
	unsigned credited : 2;
	unsigned arrived : 2;
	unsigned consumed : 2;
	unsigned switch_value : 2;
	unsigned leave_value : 2;
	bit awaits_delivery;
	bit broken;
}

Lane lanes[2];
chan wires[2] = [8] of { byte };
#define LANE lanes[me]
#define FAR_LANE lanes[1 - me]

#define heard(note) ((LANE.news & note) != 0)
#define has_told(note) ((LANE.told & note) != 0)
#define is_delivered (!LANE.awaits_delivery)
#define lane_unread (LANE.arrived - LANE.consumed)
#define released (lossy -> LANE.credited : FAR_LANE.consumed)

inline arrive(what)
{
	FAR_LANE.arrived = FAR_LANE.arrived + (what == BYTE);
	FAR_LANE.news = FAR_LANE.news | what | (what == CLOSED -> END : 0)
}

inline post(what)
{
	if
	:: !lossy -> arrive(what)
	:: lossy && !LANE.broken -> wires[me] ! what
	:: else
	fi
}

inline tell(note)
{
	LANE.told = LANE.told | note;
	LANE.awaits_delivery = lossy;
	post(note)
}

inline lose_wire()
{
	do
	:: nempty(wires[me]) -> wires[me] ? _
	:: empty(wires[me]) -> break
	od;
	skip
}

inline lane_destroy()
{
	LANE.broken = LANE.broken || lossy;
	/* These no longer matter, and states that differ only in them are one. */
	LANE.told = 0;
	LANE.credited = 0;
	LANE.awaits_delivery = false
}

/* What the transport is bound to do. Sets `moved`. */
inline transport_step()
{
	moved = true;
	if
	:: len(wires[me]) && !FAR_LANE.broken -> wires[me] ? message; arrive(message)
	:: len(wires[me]) -> lose_wire(); LANE.broken = true
	:: LANE.awaits_delivery && !LANE.broken -> LANE.awaits_delivery = false
	:: M.course == COURSE_LEAVING && !LANE.broken && FAR_LANE.broken -> LANE.broken = true /* a probe */
	:: else -> moved = false
	fi
}
