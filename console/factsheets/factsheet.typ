// Draws the blocks of blocks.py.
#let sheet = json(bytes(sys.inputs.layout))

#let ink = rgb("#1a2030")
#let muted = rgb("#586174")
#let hairline = 0.5pt + rgb("#dce0e8")
#let sunken = rgb("#f2f4f8")
#let accent = rgb("#3556d4")
#let tones = (
  met: (rgb("#14713d"), rgb("#e8f6ed")),
  missed: (rgb("#b4231d"), rgb("#fdeeec")),
  inconclusive: (rgb("#855700"), rgb("#fdf5e0")),
)
#let tone(verdict) = tones.at(verdict, default: (ink, sunken))
#let gutter = 16pt

#set document(title: "AI factsheet: " + sheet.title)
#set text(font: ("Noto Sans", "Noto Sans CJK JP", "DejaVu Sans Mono"), size: 8pt, fill: ink, ligatures: false)
#set par(leading: 0.5em, spacing: 0.75em)
#set block(spacing: 0.95em)
#set page(
  paper: sheet.paper,
  margin: (x: 14mm, top: 13mm, bottom: 15mm),
  footer: context text(size: 6.5pt, fill: muted)[
    #sheet.footer#if sheet.is_simulated [. Simulated] #h(1fr) #counter(page).display("1 of 1", both: true)
  ],
)
#show heading.where(level: 1): set text(size: 18pt, weight: 700)
#show heading.where(level: 2): it => block(
  width: 100%, above: 1.5em, below: 0.8em, inset: (bottom: 3.5pt), stroke: (bottom: 0.8pt + accent), sticky: true,
  text(size: 9.5pt, weight: 700, fill: accent, it.body),
)
// A long path or word may break anywhere, with nothing added to the text that is copied.
#show regex("[!-~]{36,}"): it => it.text.clusters().chunks(4).map(part => box(part.join())).join()

#let small(body) = text(size: 6.5pt, fill: muted, body)

#let draw-table(it) = table(
  columns: range(it.headings.len()).map(place => {
    if it.text_columns == 1 { if place == 0 { 1fr } else { auto } }
    else if place == 1 or (place == 2 and it.text_columns == 4) { 1fr } else { auto }
  }),
  align: (place, _) => if place < it.text_columns { left } else { right },
  stroke: (_, row) => (bottom: hairline),
  inset: (place, _) => (left: if place == 0 { 0pt } else { 11pt }, right: 0pt, y: 3.2pt),
  table.header(..it.headings.map(heading => text(size: 6.8pt, weight: 600, fill: muted, heading))),
  ..it.rows.flatten().map(cell => table.cell(breakable: cell.text.len() > 400, {
    text(fill: tone(cell.verdict).first(), weight: if cell.verdict == "" { 400 } else { 700 }, cell.text)
    if cell.note != "" { linebreak(); small(cell.note) }
  })),
)

#let draw(it) = {
  if it.kind == "text" and it.tone == "warning" {
    let (strong, wash) = tones.inconclusive
    block(width: 100%, fill: wash, inset: 4pt, stroke: (left: 1.5pt + strong), text(size: 7.2pt, it.text))
  } else if it.kind == "text" {
    block(if it.tone == "muted" { text(size: 7pt, fill: muted, it.text) } else { it.text })
  } else if it.kind == "code" {
    block(width: 100%, fill: sunken, inset: 4pt, radius: 2pt, {
      show regex("--[a-z-]+"): box
      small(it.label); linebreak(); text(font: ("DejaVu Sans Mono", "Noto Sans"), size: 5.9pt, it.text)
    })
  } else if it.kind == "facts" {
    let cells = it.rows.map(((label, value)) => (text(fill: muted, label), value)).flatten()
    grid(columns: (54pt, 1fr), column-gutter: 6pt, row-gutter: 5.5pt, ..cells)
  } else if it.kind == "table" {
    draw-table(it)
  } else {
    block(breakable: false, {
      block(below: 5pt, text(weight: 600, it.title))
      image(bytes(it.svg), format: "svg", width: 100%, alt: it.title)
    })
  }
}

#let section(it) = {
  heading(level: 2, it.title)
  let column(blocks) = blocks.map(draw).join()
  if it.beside.len() == 0 { column(it.blocks) } else {
    grid(columns: (1fr, 1fr), column-gutter: gutter, column(it.blocks), column(it.beside))
  }
}

#let front = {
  text(size: 7.5pt, weight: 700, fill: accent)[AI FACTSHEET]
  h(1fr)
  text(fill: muted, sheet.subtitle)
  block(above: 8pt, below: 10pt, grid(columns: (1fr, auto), align: horizon, heading(level: 1, sheet.title), {
    let violet = rgb("#9350c4")
    if sheet.is_simulated { box(stroke: 1pt + violet, radius: 8pt, inset: (x: 8pt, y: 4pt), text(weight: 700, fill: violet)[simulated]) }
  }))
  let (strong, wash) = tone(sheet.verdict)
  block(width: 100%, fill: wash, stroke: (left: 3pt + strong), inset: (x: 10pt, y: 8pt), {
    block(below: 7pt, text(size: 10pt, weight: 700, fill: strong, sheet.headline))
    for remark in sheet.remarks { block(above: 6pt, below: 0pt, remark) }
  })
  grid(columns: (1fr,) * sheet.tiles.len(), column-gutter: 6pt, ..sheet.tiles.map(tile => block(
    width: 100%, stroke: hairline, radius: 3pt, inset: (x: 8pt, y: 7pt),
    stack(spacing: 5pt, text(size: 7pt, fill: muted, tile.label), text(size: 13pt, weight: 700, tile.figure), small(tile.note)),
  )))
  for row in sheet.front {
    block(above: 13pt, grid(columns: (1fr,) * row.len(), column-gutter: gutter, ..row.map(section)))
  }
}

// The first page stands alone, so what would overflow it is set a little smaller.
#layout(room => {
  let fits(share) = measure(front, width: room.width / share).height * share <= room.height
  let share = range(100, 40, step: -3).map(percent => percent / 100).find(fits)
  if share in (1, none) { front } else {
    place(scale(share * 100%, origin: top + left, reflow: true, block(width: room.width / share, front)))
  }
})
#pagebreak()
#sheet.details.map(section).join()
